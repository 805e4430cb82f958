// Text formatting and DOM helpers. Strings from cameras are rendered as text, never as HTML.

export const KIND_LABELS = { fall: "Fall", fight: "Fight", running: "Running", unusual: "Unusual motion" };

export const formatCount = (count, singular, plural = `${singular}s`) => `${count} ${count === 1 ? singular : plural}`;

// Format `timestamp` in the browser's locale and time zone, omitting the date if it is today.
export function formatTime(timestamp) {
  const date = new Date(timestamp);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { timeStyle: "medium", dateStyle: isToday ? undefined : "short" });
}

export const cloneTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

export const getPart = (element, partName) => element.querySelector(`[data-part=${partName}]`);

// Set the badge in `element` to `state`. Its text is `state`, or `incidentLabel` for "incident".
export function renderBadge(element, state, incidentLabel) {
  const badge = element.querySelector(".badge");
  badge.dataset.state = state;
  badge.textContent = (state === "incident" && incidentLabel) || state;
}

// Set the children of `parent`. A child that is already at its index is not reinserted, so that it
// keeps its focus and any click in progress.
export function syncChildren(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

// Fill `fieldset` with a checkbox for each key of `labelsByValue`. `onChange` receives the values
// that are checked.
export function renderCheckboxes(fieldset, labelsByValue, checkedValues, onChange) {
  const checkboxes = Object.keys(labelsByValue).map((value) =>
    Object.assign(document.createElement("input"), { type: "checkbox", value, checked: checkedValues.includes(value) }));
  const labels = checkboxes.map((checkbox) => {
    const label = document.createElement("label");
    label.append(checkbox, labelsByValue[checkbox.value]);
    return label;
  });
  fieldset.replaceChildren(fieldset.querySelector("legend"), ...labels);
  fieldset.onchange = () => onChange(checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value));
}
