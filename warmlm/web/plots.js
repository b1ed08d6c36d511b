// Plots the server's speed, cache and memory over the last two minutes.

import { byId } from "./dom.js";

const SAMPLES = 120;
const WIDTH = 120; // of a plot's viewBox
const HEIGHT = 40;

class Plot {
  #figure;
  #values = [];

  constructor(id, name) {
    this.#figure = byId(id);
    this.#figure.append(byId("plot").content.cloneNode(true));
    this.#figure.querySelector(".name").textContent = name;
  }

  // The plot runs from zero to a little over its highest value.
  add(value, label, note) {
    this.#values = [...this.#values, value].slice(-SAMPLES);
    const top = 1.1 * Math.max(...this.#values) || 1;
    const step = WIDTH / Math.max(1, this.#values.length - 1);
    const points = this.#values.map((each, index) => `${index * step},${(HEIGHT - 1) * (1 - each / top)}`).join(" ");
    this.#figure.querySelector("polyline").setAttribute("points", points);
    this.#figure.querySelector("polygon").setAttribute("points", `0,${HEIGHT} ${points} ${WIDTH},${HEIGHT}`);
    this.#figure.querySelector("strong").textContent = label;
    this.#figure.querySelector("small").textContent = note;
  }
}

const speedPlot = new Plot("speed", "Speed");
const cachePlot = new Plot("cache", "Cache");
const memoryPlot = new Plot("memory", "Memory");
let previous = null;

export function plotMetrics(metrics) {
  const { queue, cache, memory } = metrics;
  const seconds = previous ? metrics.uptime_sec - previous.uptime_sec : 0;
  const rate = seconds > 0 ? Math.max(0, metrics.tokens.generated - previous.tokens.generated) / seconds : 0;
  previous = metrics;
  speedPlot.add(rate, `${rate.toFixed(0)} tokens/s`, `${queue.running} running, ${queue.waiting + queue.paused} waiting`);
  cachePlot.add(cache.memory_bytes, size(cache.memory_bytes), `${Math.round(100 * cache.hit_rate)}% of prompt tokens hit`);
  memoryPlot.add(memory.resident_bytes, size(memory.resident_bytes), `of a limit of ${size(memory.limit_bytes)}`);
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GB` : `${Math.round(bytes / 2 ** 20)} MB`;
}
