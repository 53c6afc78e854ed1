// Numbers as people read them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (number) => whole.format(number);

export const amount = (number) => (number >= 100 ? whole : brief).format(number);

export const percent = (part, all) => `${count((100 * part) / all)}%`;

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), UNITS.length - 1);
  return `${amount(number / 1024 ** power)} ${UNITS[power]}`;
}

export function milliseconds(ms) {
  if (ms < 1) return `${count(ms * 1000)} µs`;
  return ms < 1000 ? `${amount(ms)} ms` : `${amount(ms / 1000)} s`;
}

export function ago(seconds) {
  if (seconds < 1) return "now";
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}
