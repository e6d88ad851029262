// Draws each .chart from its data-figure. The charts over time share a zoom, a crosshair and bands.
const resetZoom = () => document.getElementById("reset-zoom");
const isLocal = document.documentElement.dataset.zone === "local";
// A band can be pointed at in this many places across a chart.
const HOVER_POINTS = 60;
const STRIP_HEIGHTS = { incident: 0.8, start: 0.5, finding: 0.3 };
// The Unix times that were dragged across, until the server has sent that period.
let zoom = null;
let pass = 0;

// Plotly has no time zones, so it is given each time as the text that it should show.
function toAxis(seconds) {
  if (seconds === null) return null;
  const moment = new Date(seconds * 1000);
  return new Date(moment - (isLocal ? moment.getTimezoneOffset() * 60000 : 0)).toISOString().slice(0, 19);
}

function fromAxis(text) {
  const whole = text.replace(" ", "T") + "0000-00-00T00:00".slice(text.length);
  return Date.parse(isLocal ? whole : `${whole}Z`) / 1000;
}

async function drawCharts() {
  const thisPass = ++pass;
  const bands = document.getElementById("bands")?.dataset.bands ?? "[]";
  if (resetZoom()) resetZoom().hidden = !zoom;
  for (const chart of document.querySelectorAll(".chart")) {
    const wanted = chart.dataset.figure + bands + zoom + hiddenLines(chart);
    if (chart.drawn === wanted || chart.closest("details:not([open])") || !chart.isConnected) continue;
    draw(chart, JSON.parse(bands));
    chart.drawn = wanted;
    // The page answers its reader between two charts.
    await new Promise((resume) => setTimeout(resume));
    if (thisPass !== pass) return;
  }
}

function hiddenLines(chart) {
  return [...chart.parentElement.querySelectorAll(".lines input:not(:checked)")].map((box) => box.value);
}

function draw(chart, bands) {
  const figure = JSON.parse(chart.dataset.figure);
  figure.data = figure.data.filter((line) => !hiddenLines(chart).includes(line.uid));
  const isOverTime = figure.layout.xaxis.type === "date";
  if (isOverTime) placeInTime(figure, bands);
  // On a touch screen a drag must scroll the page.
  if (matchMedia("(pointer: coarse)").matches) figure.layout.dragmode = false;
  (chart.drawn ? Plotly.react : Plotly.newPlot)(chart, figure);
  if (isOverTime && !chart.drawn) chart.on("plotly_relayout", followZoom);
}

function placeInTime({ data, layout, config }, bands) {
  const [start, end] = zoom ?? layout.xaxis.range;
  if (layout.yaxis2) {
    // Values outside a zoom would stretch the vertical axis.
    if (zoom) for (const line of data) keepBetween(line, start, end);
    const shown = bands.filter((band) => band.end >= start && band.start <= end);
    layout.shapes = [];
    for (const kind of new Set(shown.map((band) => band.kind))) {
      const ofKind = shown.filter((band) => band.kind === kind);
      data.push(stripOf(ofKind, start, end));
      // To shade the whole chart would only hide the other bands.
      layout.shapes.push(...joined(ofKind.filter((band) => band.start > start || band.end < end - (end - start) / 20)).map(shapeOf));
    }
  }
  for (const line of data) line.x = line.x.map(toAxis);
  layout.xaxis.range = [start, end].map(toAxis);
  layout.xaxis.uirevision = String(layout.xaxis.range);
  config.doubleClick = false;
}

function keepBetween(line, start, end) {
  const isKept = line.x.map((time, at) => (line.x[at + 1] ?? time) >= start && (line.x[at - 1] ?? time) <= end);
  line.x = line.x.filter((_, at) => isKept[at]);
  line.y = line.y.filter((_, at) => isKept[at]);
  if (line.marker) line.marker.size = line.marker.size.filter((_, at) => isKept[at]);
}

// Bands that overlap become one, or their shades would add up and hide the lines.
function joined(bands) {
  const found = [];
  for (const band of bands.toSorted((one, other) => one.start - other.start)) {
    const last = found.at(-1);
    if (last && band.start <= last.end) last.end = Math.max(last.end, band.end);
    else found.push({ ...band });
  }
  return found;
}

function shapeOf({ kind, start, end, colour }) {
  // The outline keeps a short band visible.
  const look = { fillcolor: colour, opacity: 0.14, line: { color: colour, width: 1.5 }, layer: "below" };
  return { type: "rect", name: kind, x0: toAxis(start), x1: toAxis(end), yref: "paper", y0: 0, y1: 0.97, ...look };
}

// The bands of one kind as a strip above the lines, which names them when it is pointed at.
function stripOf(bands, start, end) {
  const { kind, colour } = bands[0];
  const [x, text] = [[], []];
  for (const band of bands) {
    const last = Math.min(band.end, end);
    for (let time = Math.max(band.start, start); time < last; time += (end - start) / HOVER_POINTS) x.push(time);
    x.push(last, null);
    while (text.length < x.length) text.push(band.text);
  }
  const marker = kind === "start" ? { symbol: "triangle-right", size: 8 } : { symbol: "square", size: 4 };
  const look = { mode: "lines+markers", line: { color: colour, width: 4 }, marker, cliponaxis: false };
  return { name: kind, uid: kind, x, y: x.map(() => STRIP_HEIGHTS[kind]), yaxis: "y2", text, hoverinfo: "text", ...look };
}

function followZoom(change) {
  if (!("xaxis.range[0]" in change)) return;
  zoom = [change["xaxis.range[0]"], change["xaxis.range[1]"]].map(fromAxis);
  setTimeout(drawCharts);
  dispatchEvent(new CustomEvent("zoomed", { detail: zoom }));
}

// Shows the time under the pointer on every chart.
function moveCrosshair({ target, clientX }) {
  const areaOf = (chart) => chart.querySelector(".nsewdrag").getBoundingClientRect();
  const charts = [...document.querySelectorAll(".chart")].filter((chart) => chart.layout?.yaxis2 && chart.querySelector(".nsewdrag"));
  const pointed = charts.find((chart) => chart.contains(target));
  const share = pointed ? (clientX - areaOf(pointed).left) / areaOf(pointed).width : NaN;
  for (const chart of charts) {
    const isShown = share >= 0 && share <= 1;
    chart.classList.toggle("crosshair", isShown);
    if (!isShown) continue;
    const area = areaOf(chart);
    chart.style.setProperty("--at", `${area.left - chart.getBoundingClientRect().left + share * area.width}px`);
  }
}

addEventListener("pointermove", moveCrosshair);
addEventListener("click", ({ target }) => {
  if (target !== resetZoom()) return;
  zoom = null;
  drawCharts();
});
addEventListener("change", drawCharts);
addEventListener("toggle", drawCharts, true);
addEventListener("updated", () => {
  zoom = null;
  // A redraw would end a drag.
  if (!document.querySelector(".dragcover")) drawCharts();
});
drawCharts();
