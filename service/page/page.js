// Names come from the service's clients, so they only ever go into the page as text.
const $ = (id) => document.getElementById(id);
const REASONS = {
  never_stored: "Never stored",
  diverges: "Differs from a stored prefix",
  evicted: "Evicted",
  declined: "Declined",
  deleted: "Deleted",
  idle: "Removed for being idle",
  damaged: "Damaged",
  missing_window: "Sliding window missing",
  missing_state: "Recurrent state missing",
};
const FAULTS = ["dropped_blocks", "damaged_blocks", "damaged_files", "disk_errors", "device_errors", "remote_errors", "remote_dropped_blocks", "timeouts"];
const POINTS = 60;

const count = (n) => n.toLocaleString("en");
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "none yet");

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const s = Math.max(0, Math.round(seconds));
  if (s < 60) return `${s} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min ${s % 60} s`;
  if (s < 86400) return `${Math.floor(s / 3600)} h ${Math.floor((s % 3600) / 60)} min`;
  return `${count(Math.floor(s / 86400))} d ${Math.floor((s % 86400) / 3600)} h`;
}

const brief = (seconds) => (seconds < 1 ? `${+(1000 * seconds).toPrecision(3)} ms` : `${+seconds.toPrecision(3)} s`);

// A histogram has the count up to each bound, the count past the last, and then the sum.
function timing(histogram, bounds) {
  const counts = histogram.slice(0, -1);
  const total = counts.reduce((sum, n) => sum + n, 0);
  if (!total) return null;
  let seen = 0;
  const bound = bounds[counts.findIndex((n) => (seen += n) >= 0.99 * total)];
  return [count(total), brief(histogram.at(-1) / total), bound ? brief(bound) : `over ${brief(bounds.at(-1))}`];
}

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const bar = (value, max) => element("progress", [], { value, max: max || 1, title: percent(value, max) });

function table(id, header, rows, empty) {
  const row = (tag, cells) => element("tr", cells.map((cell) => element(tag, [cell], { title: cell.length > 24 ? cell : "" })));
  const none = element("tr", [element("td", [empty], { className: "empty" })]);
  $(id).replaceChildren(...(rows.length ? [row("th", header), ...rows.map((cells) => row("td", cells))] : [none]));
}

function draw(tag, attributes, text = "") {
  const made = $("chart").appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
}

function chart(history) {
  const last = history.at(-1);
  const span = Math.max(60, last.time - history[0].time);
  const [left, right] = [44, $("chart").clientWidth - 6];
  const x = (time) => right - ((right - left) * (last.time - time)) / span;
  const y = (ratio) => 176 - 168 * ratio;
  $("chart").replaceChildren();
  for (const ratio of [0, 0.25, 0.5, 0.75, 1]) {
    draw("line", { x1: left, x2: right, y1: y(ratio), y2: y(ratio) });
    draw("text", { x: left - 6, y: y(ratio) + 4, "text-anchor": "end" }, `${100 * ratio}%`);
  }
  draw("text", { x: left, y: 196 }, `${duration(span)} ago`);
  draw("text", { x: right, y: 196, "text-anchor": "end" }, "now");
  const step = Math.ceil(history.length / POINTS);
  const samples = history.filter((_, i) => (history.length - 1 - i) % step === 0);
  for (const [name, hit, asked] of [["lookups", "found", "looked_up"], ["loads", "loaded", "requested"]]) {
    $(name).textContent = percent(last[hit], last[asked]);
    const points = samples.slice(1).flatMap((now, i) => {
      const tokens = now[asked] - samples[i][asked];
      return tokens ? [[x(now.time), y(Math.min(1, (now[hit] - samples[i][hit]) / tokens))]] : [];
    });
    draw("polyline", { class: name, points: points.join(" ") });
    for (const [cx, cy] of points) draw("circle", { class: name, cx, cy, r: 2.5 });
  }
}

function showDrives(drives) {
  $("disks").hidden = !drives.length;
  table("drives", ["Folder", "Health", "Full", "Used", "Cap", "Written", "Errors"], drives.map((d) => [
    d.path,
    element("span", [d.health], { className: d.health === "ok" ? "" : "bad" }),
    bar(d.used_bytes, d.cap_bytes),
    ...[d.used_bytes, d.cap_bytes, d.written_bytes].map(size),
    count(d.errors),
  ]), "");
}

function showEngines(engines, time) {
  table("engines", ["Engine", "Host", "Process", "Model", "Connected", "Tokens asked for", "Loaded"], engines.map((e) => [
    e.name, e.host, String(e.pid), e.model, duration(time - e.since), count(e.requested_tokens), count(e.hit_tokens),
  ]), "None is connected.");
}

function showTimings({ bounds, loads, stores }) {
  const rows = [["Load from", loads], ["Store to", stores]].flatMap(([what, tiers]) =>
    Object.entries(tiers).map(([tier, histogram]) => [`${what} ${tier}`, ...(timing(histogram, bounds) ?? [])]));
  table("timings", ["Move", "Count", "Mean", "99% within"], rows.filter((row) => row.length > 1), "Nothing has moved yet.");
}

function show({ stats, pins, engines, reasons, timings, history, time }) {
  chart(history);
  showDrives(stats.drives);
  showEngines(engines, time);
  showTimings(timings);
  const tiers = Object.entries(stats.tiers).filter(([name, t]) => t.capacity_bytes || name === "remote");
  table("tiers", ["Tier", "Full", "Used", "Of", "Pinned", "Hit tokens", "Evicted"], tiers.map(([name, t]) => [
    name,
    ...(t.capacity_bytes
      ? [bar(t.used_bytes, t.capacity_bytes), ...[t.used_bytes, t.capacity_bytes, t.pinned_bytes].map(size)]
      : ["", "", "", ""]),
    count(t.hit_tokens),
    t.capacity_bytes ? count(t.evicted_blocks) : "",
  ]));
  const misses = Object.entries(reasons).sort((a, b) => b[1] - a[1]);
  const total = misses.reduce((sum, [, n]) => sum + n, 0);
  table("reasons", ["Reason", "Share", "Requests"], misses.map(([r, n]) => [REASONS[r] ?? r, bar(n, total), count(n)]), "None has.");
  $("pin-count").textContent = stats.pins > pins.length ? `${pins.length} of ${count(stats.pins)}` : "";
  table("pins", ["Id", "Tenant", "Tier", "Tokens", "Size", "Time left"], pins.map((pin) => [
    pin.id.replace(/^.*~/, ""),
    pin.tenant,
    pin.tier,
    count(pin.tokens),
    size(pin.nbytes),
    pin.expires_at ? duration(Date.parse(pin.expires_at) / 1000 - time) : "until released",
  ]), "Nothing is pinned.");
  const faults = FAULTS.filter((name) => stats[name]);
  table("faults", ["Kind", "Count"], faults.map((name) => [name.replaceAll("_", " "), count(stats[name])]), "None since the start.");
  const tenants = Object.entries(stats.tenants);
  $("quotas").hidden = !tenants.length;
  table("tenants", ["Tenant", "Full", "Used", "Quota", "Pins"], tenants.map(([name, t]) => [
    name, bar(t.used_bytes, t.quota_bytes), size(t.used_bytes), size(t.quota_bytes), `${count(t.pins)} of ${count(t.quota_pins)}`,
  ]), "");
}

function say(text, isBad) {
  Object.assign($("status"), { textContent: text, className: isBad ? "bad" : "" });
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  try {
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const response = await fetch("v1/cache/overview", { headers, signal: AbortSignal.timeout(10000) });
    const locked = response.status === 401 || response.status === 403;
    $("login").hidden = !locked;
    document.querySelector("main").hidden = locked;
    if (locked) return say(key ? "That is not the admin key." : "This service needs its admin key.", Boolean(key));
    show(await response.json());
    say("Live", false);
  } catch {
    say("The service is not answering. The figures are the last that it gave.", true);
  }
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.replace(/[^!-~]/g, ""));
  $("key").value = "";
  refresh();
});

for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
