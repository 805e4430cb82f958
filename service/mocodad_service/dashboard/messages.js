// Error messages in a popover, which is visible at any scroll position and above any dialog.

const popover = document.getElementById("messages");
const [statusErrorElement, actionErrorElement] = popover.children;

function setMessage(element, text) {
  if (element.textContent !== text) element.textContent = text;
  popover.togglePopover(false); // Reopening moves the popover above any dialog opened after it.
  popover.togglePopover(Boolean(statusErrorElement.textContent || actionErrorElement.textContent));
}

// Show a connection, store or model error. An empty `text` clears the message.
export function showStatusError(text) {
  if (text || statusErrorElement.textContent) setMessage(statusErrorElement, text);
}

// Show that an operator's action failed. The message stays until it is clicked.
export const showActionError = (text) => setMessage(actionErrorElement, text);

actionErrorElement.onclick = () => showActionError("");
