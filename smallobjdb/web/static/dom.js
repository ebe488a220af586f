// Building elements. Strings always become text nodes, so nothing from a store is ever read as markup.

/** h("a.button.quiet", { href, onclick }, ...children). Attributes and children that are null or false are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const toPercent = (fraction) => `${100 * fraction}%`;

/** Build the style that positions an element over a box in a picture. */
export function buildBoxStyle([x, y, boxWidth, boxHeight], { width, height }) {
  return { left: toPercent(x / width), top: toPercent(y / height), width: toPercent(boxWidth / width), height: toPercent(boxHeight / height) };
}
