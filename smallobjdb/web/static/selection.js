// Card selection and its action bar.

import { getViewState, saveViewState } from "./navigation.js";
import { renderThumbnail } from "./cards.js";
import { h, setChildren } from "./dom.js";
import { runAction } from "./states.js";

export class Selection {
  /** `list` is the region with the cards. `actions(all, inView)` gives [label, function or false] for each button. */
  constructor(list, { getKey, getLabel, actions }) {
    Object.assign(this, { getKey, getLabel, actions });
    this.selectedRows = new Map((getViewState().selectedRows ?? []).map((row) => [getKey(row), row]));
    this.checkboxes = new Map();
    this.bar = h("div.selection", { role: "region", "aria-label": "Selection" });
    this.element = h("div", null, this.bar);
    list.addEventListener("rendered", () => this.render());
  }

  renderCheckbox(row) {
    const key = this.getKey(row);
    const onchange = () => {
      // The bar's position is fixed, so moving it here changes only the tab order.
      input.closest(".card").after(this.bar);
      this.lastCheckbox = input;
      this.set(row, input.checked);
    };
    const input = h("input", { type: "checkbox", checked: this.selectedRows.has(key), "aria-label": `Select ${this.getLabel(row)}`, onchange });
    this.checkboxes.set(key, input);
    if (this.selectedRows.has(key)) this.selectedRows.set(key, row);
    return h("label.select", null, input);
  }

  set(row, isSelected) {
    if (isSelected) this.selectedRows.set(this.getKey(row), row);
    else this.selectedRows.delete(this.getKey(row));
    this.saveAndRender();
  }

  clear() {
    this.selectedRows.clear();
    for (const input of this.checkboxes.values()) input.checked = false;
    this.lastCheckbox?.focus({ preventScroll: true });
    this.saveAndRender();
  }

  saveAndRender() {
    if (this.element.isConnected) saveViewState({ selectedRows: [...this.selectedRows.values()] });
    this.render();
  }

  render() {
    if (!this.bar.isConnected) this.element.append(this.bar);
    const all = [...this.selectedRows.values()];
    const inView = all.filter((row) => this.checkboxes.get(this.getKey(row))?.isConnected);
    const hiddenCount = all.length - inView.length;
    const renderButton = ([label, action]) => h("button", { disabled: !action, onclick: ({ target }) => runAction(target, action) }, label);
    setChildren(this.bar, all.length > 0 && [
      h("div.ticked", null, all.map((row) => h(inView.includes(row) ? "div" : "div.unseen", { title: this.getLabel(row) }, renderThumbnail(row)))),
      h("span", { role: "status" }, `${all.length} selected`, hiddenCount > 0 && `, ${hiddenCount} not in view`),
      [...this.actions(all, inView), ["Cancel", () => this.clear()]].map(renderButton),
    ]);
  }
}
