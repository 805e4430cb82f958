// The editor for a camera's schedule: the weekly periods in which each kind of incident is raised.

import { isEffective, mergeEdits } from "./edits.js";
import { cloneTemplate, KIND_LABELS, renderCheckboxes } from "./text.js";

const DAY_LABELS = { mon: "Mon", tue: "Tue", wed: "Wed", thu: "Thu", fri: "Fri", sat: "Sat", sun: "Sun" };
const periodList = document.getElementById("periods");
const addPeriodButton = document.getElementById("add-period");

export function renderTimezone(timezone) {
  document.getElementById("timezone").textContent = timezone;
}

// Edit a copy of `schedule`. Return a function that builds the patch for the latest settings.
export function renderScheduleEditor(schedule) {
  const edits = [];

  function appendRow(edit) {
    const row = cloneTemplate("period-template");
    const period = edit.edited;
    const getField = (name) => row.querySelector(`[name=${name}]`);
    renderCheckboxes(getField("kinds"), KIND_LABELS, period.kinds, (kinds) => (period.kinds = kinds));
    renderCheckboxes(getField("days"), DAY_LABELS, period.days, (days) => (period.days = days));
    for (const fieldName of ["start", "end"]) {
      const timeInput = getField(fieldName);
      timeInput.value = period[fieldName];
      timeInput.onchange = () => (period[fieldName] = timeInput.value);
    }
    getField("remove").onclick = () => {
      delete edit.edited;
      row.remove();
      addPeriodButton.focus();
    };
    edits.push(edit);
    return periodList.appendChild(row);
  }

  periodList.replaceChildren();
  for (const period of schedule) appendRow({ original: period, edited: { ...period } });
  addPeriodButton.onclick = () => {
    const edited = { kinds: ["running"], days: Object.keys(DAY_LABELS), start: "22:00", end: "06:00" };
    appendRow({ edited }).scrollIntoView({ block: "nearest" });
  };
  return (latestSettings) => edits.some(isEffective) && { schedule: mergeEdits(latestSettings.schedule, edits, "period") };
}
