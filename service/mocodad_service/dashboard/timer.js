// A worker that ticks once a second. Browsers slow a background tab's own timers to once a minute.

setInterval(() => postMessage(null), 1000);
