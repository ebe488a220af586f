// Modal dialogs.

import { h, setChildren } from "./dom.js";
import { showToast } from "./states.js";

export function showModal(selector, label, ...content) {
  const dialog = h(selector, { onclose: () => dialog.remove(), "aria-label": label }, content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Show a form that calls `save(dialog)`, and stays open with the error message if that fails.
 *
 * A sent request cannot be cancelled, so the dialog blocks Cancel and Escape while saving. If it closes anyway, for
 * example on back navigation, an error is shown as a toast.
 */
export function showFormDialog({ title, about, verb }, content, save) {
  const [errorMessage, submit] = [h("p.problem", { role: "alert" }), h("button.primary", null, verb)];
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");

  function showSaving(saving) {
    cancel.disabled = saving;
    submit.ariaBusy = saving ? "true" : null;
    submit.textContent = saving ? "Saving…" : verb;
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (submit.ariaBusy) return;
    setChildren(errorMessage);
    showSaving(true);
    await save(dialog).then(() => dialog.close(), (error) => (dialog.open ? setChildren(errorMessage, error.message) : showToast(error.message)));
    showSaving(false);
  }

  const dialog = showModal("dialog", title,
    h("form", { onsubmit }, h("h2", null, title), h("p.soft", null, about), content, errorMessage, h("div.actions", null, cancel, submit)));
  for (const eventType of ["keydown", "cancel"]) {
    dialog.addEventListener(eventType, (event) => submit.ariaBusy && (eventType === "cancel" || event.key === "Escape") && event.preventDefault());
  }
}

export function showNameDialog({ value, required, ...labels }, save) {
  const input = h("input", { name: "name", type: "text", value, required, maxlength: 1000, autocomplete: "off", "aria-label": "Name" });
  showFormDialog(labels, input, (dialog) => save(input.value.trim(), dialog));
  input.select();
}
