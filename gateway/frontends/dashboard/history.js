const WINDOW_SECONDS = 30;

// Each sample has its whole `series`, its `name`, its `labels` and its `value`.
function parse(page) {
  return [...page.matchAll(/^(([\w:]+)(\{.*\})?) (\S+)$/gm)].map(([, series, name, text, value]) => {
    const pairs = [...(text ?? "").matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)];
    const labels = Object.fromEntries(pairs.map(([, key, escaped]) => [key, escaped.replace(/\\(.)/g, "$1")]));
    return { series, name, labels, value: Number(value) };
  });
}

const select = (samples, name, labels = {}) => samples.filter(
  (sample) => sample.name === name && Object.entries(labels).every(([key, value]) => sample.labels[key] === value));
const total = (samples, name, labels) => select(samples, name, labels).reduce((sum, sample) => sum + sample.value, 0);
const isCounter = (sample) => /_(total|count|sum)$/.test(sample.name);

// How one service's counters grew. After a restart all start from 0, also those that have passed their old values.
function growth(before, now) {
  const old = new Map(before.map((sample) => [sample.series, sample.value]));
  const counters = now.filter(isCounter), started = "process_start_time_seconds";
  const restarted = total(before, started) !== total(now, started)
    || counters.some((sample) => /_(total|count)$/.test(sample.name) && sample.value < old.get(sample.series));
  return restarted ? counters : counters.map((sample) => ({ ...sample, value: sample.value - (old.get(sample.series) ?? 0) }));
}

// The counters' growth between scrapes. A service that misses one is next compared with the last that it answered.
class Intervals {
  #latest = new Map();
  #intervals = [];
  #time;

  add(samples, time) {
    const grown = [], answered = samples.filter((sample) => sample.name !== "draftmesh_up");
    for (const service of new Set(answered.map((sample) => sample.labels.service))) {
      const its = answered.filter((sample) => sample.labels.service === service);
      if (this.#latest.has(service)) grown.push(...growth(this.#latest.get(service), its));
      this.#latest.set(service, its);
    }
    this.#intervals.push({ start: this.#time ?? time, end: time, samples: grown.filter((sample) => sample.value) });
    this.#intervals = this.#intervals.filter(({ end }) => end > time - WINDOW_SECONDS);
    this.#time = time;
  }

  // The growth in the intervals that ended so recently, and their length.
  last(seconds) {
    const recent = this.#intervals.filter(({ end }) => end > this.#time - seconds);
    return { samples: recent.flatMap(({ samples }) => samples), seconds: this.#time - recent[0]?.start };
  }
}
