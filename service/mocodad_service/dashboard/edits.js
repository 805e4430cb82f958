// Merges one operator's edits to a list with those that others have saved meanwhile.

import { RequestError } from "./api.js";

export const isJsonEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);

// Each edit has the `original` item (undefined if added) and the `edited` item (undefined if removed).
export const isEffective = ({ original, edited }) => !isJsonEqual(original, edited);

// Return `latestItems` with `edits` applied, in the same order. An unchanged item keeps its identity.
// Throw `RequestError` if an item that was modified here has also changed on the server.
export function mergeEdits(latestItems, edits, itemName) {
  const slots = latestItems.map((item) => ({ item, isMatched: false }));
  for (const edit of edits) {
    const slot = slots.find(({ item, isMatched }) => !isMatched && isJsonEqual(item, edit.original));
    if (slot) slot.isMatched = true;
    if (!isEffective(edit)) continue;
    if (slot) slot.item = edit.edited;
    else if (!edit.original) slots.push({ item: edit.edited, isMatched: true });
    else if (edit.edited) {
      throw new RequestError(`someone else has changed a ${itemName} that you changed: close this, and open it again`);
    }
  }
  return slots.flatMap(({ item }) => item ?? []);
}
