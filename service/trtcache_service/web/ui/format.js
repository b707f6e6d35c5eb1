// Formats numbers, times and targets as text.

export const NONE = "–";

export const count = (value) => (value == null ? NONE : value.toLocaleString("en"));
export const counted = (value, noun, plural = `${noun}s`) => `${count(value)} ${value === 1 ? noun : plural}`;
export const shortKey = (key) => key.slice(0, 12);
export const aliasLink = (name) => `#/aliases/${name}`;
export const isActive = (record) => record.status === "queued" || record.status === "building";

// An engine that also came from a file of its own is a whole model too, whichever other models have it as a part.
export const isOnlyPart = (record) => Boolean(record.part_of) && !record.source?.name;

export function modelName(record) {
  if (isOnlyPart(record)) return `${record.part_of[0].name ?? "A model"}, part ${record.part_of[0].index}`;
  return record.name || `graph ${record.graph_hash.slice(0, 8)}`;
}

// Writes the compute capability 8.9 as sm_89.
export const sm = (capability) => `sm_${capability.replace(".", "")}`;

export function bytes(size) {
  if (size == null) return NONE;
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  for (; size >= 999.5 && units.length > 1; size /= 1000) units.shift();
  return `${Number(size.toPrecision(3))} ${units[0]}`;
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 9.95) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  const minutes = Math.round(whole / 60);
  return `${count(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

// Formats a fraction as a percentage. It shows 0% only for exactly 0, and never rounds up to 100%.
export function percent(share) {
  if (share == null) return NONE;
  if (share > 0 && share < 0.001) return `${number(share * 100, 2)}%`;
  return `${Math.min(Number((share * 100).toFixed(1)), share < 1 ? 99.9 : Infinity)}%`;
}

export function number(value, digits = 4) {
  if (value == null) return NONE;
  const rounded = Number(value.toPrecision(digits));
  const isExtreme = rounded !== 0 && (Math.abs(rounded) < 1e-5 || Math.abs(rounded) >= 1e7);
  return isExtreme ? rounded.toExponential() : String(rounded);
}

// Formats a cosine similarity. It truncates, so that a value just under the limit is never shown as equal to it.
export const cosine = (value) => (value == null ? NONE : value.toFixed(12).slice(0, -7));

export function shape(dimensions) {
  if (!Array.isArray(dimensions)) return NONE;
  return dimensions.map((size) => (size === -1 || size === null ? "?" : size)).join("×") || "scalar";
}

export function moment(text) {
  if (!text) return NONE;
  const time = new Date(text);
  return new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 16).replace("T", " ");
}

export function library({ backend, version }) {
  return `${backend === "tensorrt-rtx" ? "TensorRT-RTX" : "TensorRT"} ${version}`;
}

// Describes the GPUs that an engine runs on. It takes an engine record or one of an alias's engines.
export function hardware({ target, min_compute_capability: lowest }) {
  const capabilities = target.compute_capability.map(sm).join(" ");
  const gpus = [target.gpu, capabilities, target.hardware_compatibility].filter(Boolean).join(", ") || "default GPUs";
  return lowest && !capabilities ? `${gpus} from ${sm(lowest)}` : gpus;
}

export function precisionOf(record) {
  const remainder = record.key_parts?.lowering?.remainder;
  return [record.precision, remainder].filter(Boolean).join("+").toUpperCase();
}

// Formats any JSON value as text, without quotes around a string.
export function plain(value) {
  if (value == null) return NONE;
  return typeof value === "string" ? value : JSON.stringify(value);
}

// Formats JSON with indentation, but keeps a list of numbers or strings on one line.
export function indented(value, margin = "") {
  const isFlat = (it) => it === null || typeof it !== "object";
  if (isFlat(value)) return JSON.stringify(value);
  const isList = Array.isArray(value);
  if (isList && value.every(isFlat)) return `[${value.map((it) => indented(it)).join(", ")}]`;
  const inner = `${margin}  `;
  const line = ([name, member]) => `${inner}${isList ? "" : `${JSON.stringify(name)}: `}${indented(member, inner)}`;
  const lines = Object.entries(value).map(line).join(",\n");
  return isList ? `[\n${lines}\n${margin}]` : lines ? `{\n${lines}\n${margin}}` : "{}";
}
