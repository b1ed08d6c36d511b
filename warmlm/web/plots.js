// The server's state in the header, and plots of its speed, cache and memory.

import { request } from "./server.js";

const SAMPLES = 120; // one a second
const [WIDTH, HEIGHT] = [120, 40]; // of a plot's viewBox

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GB` : `${Math.round(bytes / 2 ** 20)} MB`;
}

// Gives a function that adds a sample. Each plot runs from zero to a little over its highest.
function plot(id, name) {
  const figure = document.getElementById(id);
  const values = [];
  figure.append(document.getElementById("plot").content.cloneNode(true));
  figure.querySelector(".name").textContent = name;
  return (value, label, note) => {
    values.push(value);
    values.splice(0, values.length - SAMPLES);
    const [top, step] = [1.1 * Math.max(...values) || 1, WIDTH / Math.max(1, values.length - 1)];
    const points = values.map((each, index) => `${index * step},${(HEIGHT - 1) * (1 - each / top)}`).join(" ");
    figure.querySelector("polyline").setAttribute("points", points);
    figure.querySelector("polygon").setAttribute("points", `0,${HEIGHT} ${points} ${WIDTH},${HEIGHT}`);
    figure.querySelector("strong").textContent = label;
    figure.querySelector("small").textContent = note;
  };
}

const [speed, cache, memory] = [plot("speed", "Speed"), plot("cache", "Cache"), plot("memory", "Memory")];
let before = null;
let declined = false; // to give the key; sending a message asks again

function showStatus(text, well) {
  const status = document.getElementById("status");
  if (status.textContent !== text) status.title = status.textContent = text;
  status.classList.toggle("unwell", !well);
}

async function sample() {
  const health = await (await fetch("health")).json();
  if (health.status === "ok") showStatus([health.model.split("/").pop(), health.kernels].filter(Boolean).join(" · "), true);
  else if (health.status === "loading") showStatus("Loading the model", true);
  else showStatus(health.reason ?? health.status, false);

  const response = await request("metrics", {}, !declined);
  declined = response.status === 401;
  if (!response.ok) return;
  const now = await response.json();
  const seconds = before ? now.uptime_sec - before.uptime_sec : 0;
  const rate = seconds > 0 ? Math.max(0, now.tokens.generated - before.tokens.generated) / seconds : 0;
  before = now;
  speed(rate, `${rate.toFixed(0)} tokens/s`, `${now.queue.running} running, ${now.queue.waiting + now.queue.paused} waiting`);
  const hits = `${Math.round(100 * now.cache.hit_rate)}% of prompt tokens were cached`;
  cache(now.cache.memory_bytes, size(now.cache.memory_bytes), hits);
  memory(now.memory.resident_bytes, size(now.memory.resident_bytes), `of a limit of ${size(now.memory.limit_bytes)}`);
}

for (;;) {
  if (!document.hidden) await sample().catch(() => showStatus("The server can't be reached", false));
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
