"""An incident's lifecycle after detection: transitions, reviews, reminders and explanations."""
