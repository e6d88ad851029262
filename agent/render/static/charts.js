// Draws each .chart from its data-figure. The charts over time share one zoom.
const resetZoom = () => document.getElementById("reset-zoom");
let zoom = null;

function drawCharts() {
  for (const chart of document.querySelectorAll(".chart")) {
    const wanted = chart.dataset.figure + zoom;
    if (chart.drawn === wanted) continue;
    const figure = JSON.parse(chart.dataset.figure);
    const isOverTime = figure.layout.xaxis.type === "date";
    if (isOverTime) {
      figure.layout.xaxis.range = zoom ?? figure.layout.xaxis.range;
      figure.layout.xaxis.uirevision = String(figure.layout.xaxis.range);
    }
    // On a touch screen a drag must scroll the page.
    if (matchMedia("(pointer: coarse)").matches) figure.layout.dragmode = false;
    (chart.drawn ? Plotly.react : Plotly.newPlot)(chart, figure);
    if (isOverTime && !chart.drawn) chart.on("plotly_relayout", followZoom);
    chart.drawn = wanted;
  }
  if (resetZoom()) resetZoom().hidden = !zoom;
}

function followZoom(change) {
  if ("xaxis.range[0]" in change) zoom = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
  else if ("xaxis.autorange" in change || "xaxis.range" in change) zoom = null;
  else return;
  setTimeout(drawCharts);
}

addEventListener("click", ({ target }) => {
  if (target !== resetZoom()) return;
  zoom = null;
  drawCharts();
});
addEventListener("updated", drawCharts);
drawCharts();
