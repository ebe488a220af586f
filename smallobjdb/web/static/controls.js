// Headings, filters and other controls that several views have.

import { isFiltered, updateUrlValues } from "./navigation.js";
import { downloadFile, server } from "./api.js";
import { h } from "./dom.js";
import { runAction } from "./states.js";
import { addDays, formatFilters } from "./format.js";

const TYPING_DEBOUNCE_MS = 300;
const FORMATS = {
  report: "Report for citing (HTML)",
  csv: "Table (CSV)",
  clips: "Video excerpts (ZIP)",
  edl: "Edit list (EDL)",
  otio: "Edit list (OpenTimelineIO)",
  webvtt: "Subtitle tracks (ZIP)",
  annotations: "Web Annotations",
};
const PICTURE_FORMATS = { crops: "Crops (ZIP)", coco: "Boxes (COCO)", xmp: "Keyword sidecars (ZIP)" };

export const SORT_OPTIONS = [["", "Surest first"], ["time", "Earliest first"]];

export function renderHeading(title, description, ...actions) {
  document.title = `${title} · smallobjdb`;
  return h("header.heading", null,
    h("div", null, h("h1", null, title), description && h("p.soft", null, description)),
    h("div.actions", null, actions));
}

export const renderSection = (title, ...content) => h("section", null, h("h2", null, title), content);

export function renderFacts(kind, pairs) {
  const entries = Object.entries(pairs).filter(([, value]) => value);
  return h(`dl.${kind}`, null, entries.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));
}

export function renderTable(columns, rows) {
  return h("div.panel.scroll", { tabindex: 0 }, h("table", null,
    h("thead", null, h("tr", null, columns.map((name) => h("th", null, name)))),
    h("tbody", null, rows.map((cells) => h("tr", null, cells.map((cell) => h("td", null, cell)))))));
}

export const renderFilterNote = (values) => isFiltered(values) && h("p.count.soft.small", null, `Counted for ${formatFilters(values)} only.`);

/** `files` maps each label to a function that returns the current [route, query]. */
export function renderDownloadMenu(files) {
  const summary = h("summary.button", null, "Download");
  const save = (buildRequest) => {
    menu.open = false;
    summary.focus();
    runAction(summary, () => downloadFile(...buildRequest()));
  };
  const menu = h("details.menu", { onkeydown: ({ key }) => key === "Escape" && (menu.open = false) },
    summary,
    h("div", null, Object.entries(files).map(([label, buildRequest]) => h("button", { onclick: () => save(buildRequest) }, label))));
  return menu;
}

/** Build the `files` of `renderDownloadMenu` for a result list. `route` is a path, or a function that returns one. */
export function buildExportRequests(route, getQuery, isFootage = false) {
  const buildRequest = (format) => () => [typeof route === "string" ? route : route(), { ...getQuery(), format }];
  const isAvailable = ([format]) => format === "report" || server.formats.includes(format === "otio" ? "edl" : format);
  const formats = Object.entries({ ...FORMATS, ...(!isFootage && PICTURE_FORMATS) }).filter(isAvailable);
  return Object.fromEntries(formats.map(([format, label]) => [label, buildRequest(format)]));
}

/** Controls bound to a view's `values`. Each change updates the URL and then calls `onChange`. */
export class Toolbar {
  constructor(values, onChange) {
    this.values = values;
    this.set = (name, value) => {
      updateUrlValues(values, { [name]: value });
      onChange();
    };
  }

  renderSelect(name, label, options) {
    const items = options.map(([value, text]) => h("option", { value, selected: value === this.values[name] }, text));
    return renderField(label, h("select", { name, onchange: (event) => this.set(name, event.target.value) }, items));
  }

  renderTextInput(name, label) {
    let timer;
    const oninput = ({ target }) => {
      clearTimeout(timer);
      timer = setTimeout(() => target.isConnected && this.set(name, target.value.trim()), TYPING_DEBOUNCE_MS);
    };
    return h("label.field.find", null, h("input", { type: "search", name, value: this.values[name], placeholder: label, "aria-label": label, oninput }));
  }

  renderCheckbox(name, label) {
    const onchange = (event) => this.set(name, event.target.checked);
    return h("label.tick", null, h("input", { type: "checkbox", name, checked: Boolean(this.values[name]), onchange }), label);
  }

  /** The displayed end date is inclusive and the API's is exclusive: `dayOffset` is the difference. */
  renderDateInput(name, label, dayOffset) {
    const isValidDate = !Number.isNaN(Date.parse(this.values[name]));
    // A field that is partly erased has no value, and is no filter. A year that is still being typed is out of range.
    const oninput = ({ target }) => {
      const next = target.value && target.validity.valid && addDays(target.value, dayOffset);
      if (next !== false && next !== (this.values[name] ?? "")) this.set(name, next);
    };
    const value = isValidDate && addDays(this.values[name], -dayOffset);
    return renderField(label, h("input", { type: "date", name, value, min: "1800-01-01", max: "9000-01-01", oninput }));
  }

  /** Render the channel and date filters, then `others`. They are collapsed in a narrow viewport. */
  render(...others) {
    const channels = [...new Set([...server.channels, this.values.channel].filter(Boolean))];
    const onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
    const [fields, isSearch] = [others.flat(), (control) => control && control.matches(".find")];
    return h("div.toolbar", null,
      fields.filter(isSearch),
      h("button.unfold.quick", { "aria-expanded": "false", onclick }, "Filters"),
      channels.length > 0 && this.renderSelect("channel", "Channel", [["", "All"], ...channels.map((name) => [name, name])]),
      this.renderDateInput("since", "From", 0),
      this.renderDateInput("until", "To", 1),
      fields.filter((control) => !isSearch(control)));
  }
}

const renderField = (label, control) => h("label.field", null, h("span", null, label), control);

/** Render a group of mutually exclusive toggle buttons. */
export function renderSwitcher(label, options, current, onSelect) {
  const buttons = options.map(([value, text]) => {
    const onclick = ({ target }) => {
      for (const button of buttons) button.ariaPressed = String(button === target);
      onSelect(value);
    };
    return h("button", { "aria-pressed": String(value === current), onclick }, text);
  });
  return h("div.switcher", { role: "group", "aria-label": label }, buttons);
}
