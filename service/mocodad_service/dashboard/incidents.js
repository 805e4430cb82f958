// The incident list. Its filters are stored in the URL's query, under the API's parameter names.

import { ACTION_TIMEOUT_MS, POLL_TIMEOUT_MS, sendRequest } from "./api.js";
import { showActionError } from "./messages.js";
import { cloneTemplate, formatTime, getPart, KIND_LABELS, renderBadge, syncChildren } from "./text.js";

const PAGE_SIZE = 50;
const MAX_PAGE_SIZE = 1000;
const END_REASON_LABELS = {
  recovered: "recovered",
  lost: "lost from view",
  camera_offline: "camera went offline",
  restarted: "tracking restarted",
};
const filterForm = document.getElementById("filters");
const loadOlderButton = document.getElementById("load-older");
const unreviewedButton = document.getElementById("unreviewed-count");
let rowsById = new Map();
// `incidents` are sorted newest first, `cursor` identifies the next page, and `revision` is the
// server's revision when they were fetched. Once older pages are shown, `minSortKey` is where the list
// ends. Changing a filter replaces the whole object.
let currentList = { incidents: [] };

// Return an incident's sort key, in the same format as the API's cursor.
function getSortKey({ start_time: startTime, id }) {
  const startTimeMs = Math.max(Date.parse(startTime), 0);
  return `${String(startTimeMs).padStart(13, "0")}:${id}`;
}

export const needsAcknowledgement = (incident) =>
  incident.kind === "fall" && !incident.muted && !incident.acknowledged_at && incident.verdict !== "normal";

export const formatTitle = ({ kind, zone, camera }) => [KIND_LABELS[kind], zone, camera].filter(Boolean).join(" · ");

// Return an incident's details as an array of strings. Only the kind "unusual" has a ratio to the
// threshold, because the other kinds are raised on other evidence.
export function formatDetails(incident) {
  const { start_time: startTime, end_time: endTime } = incident;
  return [
    `track ${incident.track_id}`,
    endTime ? `${((new Date(endTime) - new Date(startTime)) / 1000).toFixed(1)} s` : "ongoing",
    incident.onset_seen === false && "found on the floor",
    incident.confidence != null && `confidence ${incident.confidence.toFixed(2)}`,
    END_REASON_LABELS[incident.end_reason],
    incident.kind === "fall" && endTime && incident.end_reason !== "recovered" && "not seen to get up",
    incident.kind === "unusual" && `${(incident.peak_score / incident.threshold).toFixed(1)}× the threshold`,
  ].filter(Boolean);
}

function getIncidentState(incident) {
  if (needsAcknowledgement(incident)) return "unanswered";
  if (incident.verdict) return incident.verdict;
  if (incident.acknowledged_at) return "acknowledged";
  if (incident.muted) return "muted";
  return incident.state === "open" ? "ongoing" : "";
}

// Return the row element for `incident`, reusing its existing row if there is one.
function renderRow(incident) {
  const row = rowsById.get(incident.id) ?? cloneTemplate("incident-template");
  row.querySelector("a").href = `#incident=${incident.id}`;
  row.querySelector("strong").textContent = formatTitle(incident);
  row.querySelector("time").textContent = formatTime(incident.start_time);
  const details = formatDetails(incident);
  if (needsAcknowledgement(incident) && incident.verdict) details.push(incident.verdict);
  if (incident.acknowledged_by) details.push(`acknowledged by ${incident.acknowledged_by}`);
  getPart(row, "details").textContent = details.join(" · ");
  renderBadge(row, getIncidentState(incident));
  return row;
}

function renderList() {
  rowsById = new Map(currentList.incidents.map((incident) => [incident.id, renderRow(incident)]));
  syncChildren(document.getElementById("incidents"), [...rowsById.values()]);
  const query = buildFilterQuery();
  const hasTimeFilter = query.has("since") || query.has("until");
  filterForm.querySelector("summary").textContent = hasTimeFilter ? "Time: filtered" : "Time";
  filterForm.querySelector("summary").classList.toggle("active", hasTimeFilter);
  document.getElementById("export").href = `incidents?${new URLSearchParams([...query, ["format", "csv"]])}`;
  const emptyState = document.getElementById("no-incidents");
  emptyState.hidden = rowsById.size > 0 || currentList.revision === undefined;
  emptyState.textContent = query.size ? "No incidents match these filters." : "No incidents.";
  loadOlderButton.hidden = !currentList.cursor;
}

// Return the filters as `URLSearchParams`. A field whose value in the URL was invalid is empty, and
// empty fields are omitted.
function buildFilterQuery() {
  const query = new URLSearchParams();
  for (const { name, type, value } of filterForm.elements) {
    if (name && value) query.append(name, type === "datetime-local" ? new Date(value).toISOString() : value);
  }
  return query;
}

// Convert `timestamp` to the value of a `datetime-local` input, or to "" if it is null or invalid.
function toLocalDateTime(timestamp) {
  const date = new Date(timestamp ?? NaN);
  const localDate = new Date(date - 60_000 * date.getTimezoneOffset());
  return localDate.toJSON()?.slice(0, 16) ?? "";
}

function loadFiltersFromUrl() {
  const query = new URLSearchParams(location.search);
  const cameraName = query.get("camera");
  if (cameraName) filterForm.elements.camera.add(new Option(cameraName, cameraName));
  for (const field of filterForm.elements) {
    const value = query.get(field.name);
    field.value = field.type === "datetime-local" ? toLocalDateTime(value) : (value ?? "");
    if (field.selectedIndex < 0) field.value = "";
  }
  filterForm.querySelector("details").open = query.has("since") || query.has("until");
}

// Fetch a page of incidents from `cursor`, or else every incident down to `minSortKey`.
async function fetchPage(cursor, minSortKey) {
  const query = buildFilterQuery();
  const incidents = [];
  const timeoutMs = cursor ? ACTION_TIMEOUT_MS : POLL_TIMEOUT_MS;
  const isRange = minSortKey !== undefined;
  query.set("limit", isRange ? Math.min(currentList.incidents.length + PAGE_SIZE, MAX_PAGE_SIZE) : PAGE_SIZE);
  do {
    if (cursor) query.set("cursor", cursor);
    const { data, headers } = await sendRequest(`incidents?${query}`, { timeoutMs });
    incidents.push(...data);
    const nextPageLink = headers.get("link")?.match(/<(.*)>/)[1];
    cursor = new URLSearchParams(nextPageLink).get("cursor");
  } while (isRange && cursor && cursor > minSortKey);
  if (!isRange) return { incidents, cursor };
  const shownIncidents = incidents.filter((incident) => getSortKey(incident) >= minSortKey);
  return { incidents: shownIncidents, cursor: cursor || shownIncidents.length < incidents.length ? minSortKey : null };
}

// Update every row of `list` to `revision`. The result is dropped if the list has grown meanwhile.
async function reloadList(list, revision) {
  const { minSortKey } = list;
  const page = await fetchPage(undefined, minSortKey);
  if (list.minSortKey === minSortKey) Object.assign(list, page, { revision });
}

export async function refreshIncidents(cameras, overview) {
  unreviewedButton.textContent = `${overview.unreviewed.toLocaleString()} to review`;
  const cameraSelect = filterForm.elements.camera;
  const optionsByName = new Map([...cameraSelect.options].reverse().map((option) => [option.value, option]));
  const cameraNames = new Set(["", cameraSelect.value, ...overview.cameras, ...cameras.map((info) => info.camera)]);
  syncChildren(cameraSelect, [...cameraNames].sort().map((name) => optionsByName.get(name) ?? new Option(name, name)));
  if (overview.revision !== currentList.revision) await reloadList(currentList, overview.revision);
  renderList();
}

// Replace the list's entry for `incident` at once. The next refresh applies the filters to it.
export function updateListEntry(incident) {
  currentList.incidents = currentList.incidents.map((entry) => (entry.id === incident.id ? incident : entry));
  renderList();
}

async function loadOlderPage() {
  const list = currentList;
  const { cursor: startCursor, incidents: newerIncidents, minSortKey, revision } = list;
  const { incidents, cursor } = await fetchPage(startCursor);
  if (list.minSortKey !== minSortKey) return;
  Object.assign(list, { cursor, minSortKey: cursor ?? "", revision, incidents: [...newerIncidents, ...incidents] });
  renderList();
}

// Return the next older incident in the list if `isOlder`, otherwise the next newer one. `incident`
// itself need not be in the list.
export async function findAdjacentIncident(incident, { isOlder }) {
  const sortKey = getSortKey(incident);
  const findOlderIncident = () => currentList.incidents.find((entry) => getSortKey(entry) < sortKey);
  while (!findOlderIncident() && currentList.cursor) await loadOlderPage();
  return isOlder ? findOlderIncident() : currentList.incidents.findLast((entry) => getSortKey(entry) > sortKey);
}

function resetList() {
  currentList = { incidents: [] };
  // An error is ignored here: the next `refreshIncidents` retries, and its error is reported.
  reloadList(currentList, null).then(renderList, () => {});
  renderList();
}

function applyFilters() {
  const query = buildFilterQuery();
  history.replaceState(history.state, "", `${location.pathname}${query.size ? "?" : ""}${query}`);
  resetList();
}

// Back and Forward can lead to an entry with other filters.
addEventListener("popstate", () => {
  if (`${new URLSearchParams(location.search)}` === `${buildFilterQuery()}`) return;
  loadFiltersFromUrl();
  resetList();
});

for (const [kind, label] of Object.entries(KIND_LABELS)) filterForm.elements.kind.add(new Option(label, kind));
loadFiltersFromUrl();
filterForm.onchange = applyFilters;
unreviewedButton.onclick = () => {
  filterForm.elements.verdict.value = "unreviewed";
  applyFilters();
};
loadOlderButton.onclick = () =>
  loadOlderPage().catch((error) => showActionError(`Older incidents could not be shown. ${error.message}`));
