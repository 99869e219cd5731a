// Charts, by plotly.js. A series differs from the others in shape as well as in colour.

const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon"];
const COLOURS = ["#7f8794", "#2f7de1", "#e08a00", "#14a085", "#b05fd6", "#9a7b4f", "#d6609a"];

// Plotly reads a few tags in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function colour(name) {
  const probe = document.body.appendChild(h("span"));
  probe.style.color = `var(--${name})`;
  const found = getComputedStyle(probe).color;
  probe.remove();
  return found;
}

function chart(title, kind, traces, { x, y, ...layout }, onPoint) {
  if (!document.getElementById("data-plotly")) return h("div", {}, h("h3", {}, title), h("p.faint", {}, "No chart: plotly was not installed."));
  const node = h(`div.chart${kind}`, { role: "img", "aria-label": title });
  const loading = once("plotly", async () => document.head.append(h("script", {}, await unpack("plotly").text())));
  loading.then(async () => {
    await new Promise(requestAnimationFrame);
    if (!node.isConnected) return;
    const axis = ({ title, ...rest }) => ({
      title: { text: title, standoff: 8 }, automargin: true, zeroline: false,
      gridcolor: colour("rule"), linecolor: colour("rule"), ...rest,
    });
    await Plotly.newPlot(node, traces, {
      xaxis: axis(x), yaxis: axis(y), margin: { l: 10, r: 10, t: 10, b: 10 }, hovermode: "closest",
      font: { color: colour("faint"), family: "system-ui, sans-serif" }, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" }, ...layout,
    }, { displayModeBar: false, responsive: true });
    if (onPoint) node.on("plotly_click", ({ points }) => onPoint(points[0].customdata));
  });
  return h("div", {}, h("h3", {}, title), node);
}

// `place` gives a cell's height on the chart and the words for it, or null to leave it out.
function againstSize(index, cases, title, y, place, layout = {}) {
  const traces = index.backends.map((backend, n) => {
    const points = cases.map((each) => [each, each.cells[n] && each.elements ? place(each.cells[n]) : null]).filter(([, at]) => at);
    const wrong = points.map(([each]) => each.cells[n].verdict === "mismatch");
    const symbol = SYMBOLS[n % SYMBOLS.length];
    return {
      type: "scatter", mode: "markers", name: plain(backend), hoverinfo: "text",
      x: points.map(([each]) => each.elements), y: points.map(([, [height]]) => height), customdata: points.map(([each]) => each.id),
      text: points.map(([each, [, words]]) => `${plain(backend)}: ${each.cells[n].verdict}, ${words}<br>${plain(each.summary.slice(0, 70))}`),
      marker: {
        color: COLOURS[n % COLOURS.length], opacity: 0.8, size: wrong.map((is) => (is ? 13 : 7)),
        symbol: points.map(([, [, , hollow]]) => symbol + (hollow ? "-open" : "")),
        line: { color: colour("bad"), width: points.map(([, [, , hollow]], at) => (wrong[at] ? 2.5 : hollow ? 1.2 : 0)) },
      },
    };
  }).filter((trace) => trace.x.length);
  const x = { title: "elements, as run", type: "log", exponentformat: "SI", minorloglabels: "complete" };
  return traces.length > 0 && chart(title, "", traces, { x, y, showlegend: true, ...layout }, (id) => (location.hash = link("case", id)));
}

// A logarithmic axis, and an error's height on it. Zero and infinity have no place there, so each gets a line of its own.
function errorAxis(title, errors) {
  const finite = errors.filter(Number.isFinite);
  const top = Math.min(12, Math.ceil(Math.log10(finite.reduce((a, b) => Math.max(a, b), 10))));
  const powers = Array.from({ length: top + 2 }, (_, n) => n - 1).filter((power) => top < 7 || power % 2 === 0);
  const y = { title, tickvals: [-2, ...powers, top + 1], ticktext: ["0", ...powers.map((p) => (p < 4 ? count(10 ** p) : `1e${p}`)), "NaN, ∞"], range: [-2.4, top + 1.5] };
  const height = (ulp) => (ulp === 0 ? -2 : ulp === Infinity ? top + 1 : Math.min(top, Math.max(-1.5, Math.log10(ulp))));
  return [y, height];
}

function errorChart(index, cases) {
  const [y, height] = errorAxis("ULP", cases.flatMap((each) => each.cells.map((cell) => cell?.referenceUlp)));
  const place = ({ referenceUlp: ulp }) => (ulp == null ? null : [height(ulp), `${figure(ulp)} ULP`]);
  return againstSize(index, cases, "Largest error against the reference (mismatches are large and ringed)", y, place);
}

// A module has one place for both passes: that of its first kernel. `blamed` is the module that the result names.
function depthChart(layers, blamed) {
  const modules = [...new Set(layers.map((layer) => layer.module))];
  const depth = new Map(modules.map((module, n) => [module, n + 1]));
  const [y, height] = errorAxis("largest error, in epsilons", layers.map((layer) => layer.error));
  const series = (name, chosen, style) => ({
    type: "scatter", name, hoverinfo: "text", ...style,
    x: chosen.map((layer) => depth.get(layer.module)), y: chosen.map((layer) => height(layer.error)),
    text: chosen.map((layer) => `${plain(moduleName(layer.module))}, ${layer.backward ? "backward" : "forward"}<br>${layer.verdict}, ${figure(layer.error)} epsilons`),
  });
  const passes = ["forward", "backward"].map((name, n) => {
    const chosen = layers.filter((layer) => layer.backward === Boolean(n)).sort((a, b) => depth.get(a.module) - depth.get(b.module));
    const [color, size] = [COLOURS[n + 1], modules.length > 60 ? 4 : 7];
    return series(name, chosen, { mode: "lines+markers", marker: { color, size, symbol: SYMBOLS[n] }, line: { color, width: 0.7, dash: n ? "dot" : "solid" } });
  });
  const ring = { mode: "markers", marker: { symbol: "circle-open", size: 17, color: colour("bad"), line: { width: 2.5 } } };
  const traces = [...passes, series("wrong", layers.filter((layer) => layer.verdict === "mismatch"), ring)].filter((trace) => trace.x.length);
  const names = modules.length <= 12 && { tickvals: [...depth.values()], ticktext: modules.map((module) => plain(moduleName(module).replace(/^.+(.{20})$/u, "…$1"))) };
  const x = { title: "modules, in order of execution", showgrid: false, range: [0.5 - modules.length / 50, 0.5 + modules.length * 1.02], ...names };
  const at = blamed != null && depth.get(blamed);
  const mark = at && {
    shapes: [{ type: "line", yref: "paper", x0: at, x1: at, y0: 0, y1: 1, layer: "below", line: { color: colour("bad"), width: 1, dash: "dash" } }],
    annotations: [{ x: at, y: 1, yref: "paper", yanchor: "top", xanchor: 2 * at > modules.length ? "right" : "left", showarrow: false, text: plain(moduleName(blamed)), font: { color: colour("bad") } }],
  };
  return chart("Error against depth", "", traces, { x, y, showlegend: true, ...mark });
}

function speedChart(index, cases) {
  const even = { type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, layer: "below", line: { color: colour("faint"), width: 1, dash: "dot" } };
  const place = ({ speedup, leftOut }) => speedup && [speedup, `${figure(speedup)}×`, leftOut];
  const y = { title: "eager's time / backend's", type: "log", ticksuffix: "×", dtick: "D2", minorloglabels: "complete" };
  return againstSize(index, cases, "Speedup (hollow points count in no average)", y, place, { shapes: [even] });
}

function histogram({ allowed, wrong }) {
  const last = allowed.length - 1;
  const label = (bin) => (bin === 0 ? "0" : bin === last ? "NaN, ∞" : bin === last - 1 ? "more" : bin <= 11 ? `≤${2 ** (bin - 1)}` : `≤2<sup>${bin - 1}</sup>`);
  const highest = allowed.findLastIndex((_, bin) => bin < last && allowed[bin] + wrong[bin] > 0);
  const bins = [...Array(Math.max(highest, 4) + 1).keys(), last];
  const bars = (name, counts, marker) => ({ type: "bar", name, x: bins.map(label), y: bins.map((bin) => counts[bin] || null), marker });
  const traces = [bars("within the allowance", allowed, { color: COLOURS[0] }), bars("wrong", wrong, { color: colour("bad"), pattern: { shape: "/", solidity: 0.6 } })];
  const y = { title: "elements", type: "log", dtick: 1, exponentformat: "SI", range: [-0.3, Math.log10(Math.max(...allowed, ...wrong, 5)) + 0.3] };
  return chart("Errors by size", ".low", traces, { x: { title: "ULP from the reference", type: "category", showgrid: false, tickangle: 0, dtick: bins.length > 14 ? 3 : 1, tick0: (bins.length - 1) % 3 }, y, showlegend: true });
}

function errorMap({ shape, map }) {
  const total = shape.reduce((a, b) => a * b, 1);
  const dim = Math.max(0, shape.findLastIndex((size) => size > 1));
  const width = shape[dim] ?? 1;
  // The first place of each block, as error_profile.py divides them, and one past the last.
  const edges = (size, blocks) => Array.from({ length: blocks + 1 }, (_, n) => Math.ceil((n * size) / blocks));
  const [xs, ys] = [edges(width, map[0].length), edges(total / width, map.length)];
  const area = (row, column) => (ys[row + 1] - ys[row]) * (xs[column + 1] - xs[column]);
  const trace = {
    type: "heatmap", x: xs.map((x) => x - 0.5), y: ys.map((y) => y - 0.5), zmin: 0, zmax: 1, xgap: 1, ygap: 1, showscale: false, hoverinfo: "text",
    // One wrong element among thousands must still show.
    z: map.map((cells, row) => cells.map((wrong, column) => wrong && 0.45 + (0.55 * wrong) / area(row, column))),
    text: map.map((cells, row) => cells.map((wrong, column) => `${count(wrong)} of ${count(area(row, column))} wrong, from row ${ys[row]}, column ${xs[column]}`)),
    colorscale: [[0, colour("panel")], [1, colour("bad")]],
  };
  const ticks = (size) => ({ showgrid: false, ...(size < 8 && { dtick: 1 }) });
  return chart("Where the wrong elements are", ".low", [trace], {
    x: { title: `dimension ${dim}`, ...ticks(width) },
    y: { title: dim > 1 ? `dimensions 0 to ${dim - 1}` : dim ? "dimension 0" : "", autorange: "reversed", showticklabels: dim > 0, ...ticks(total / width) },
  });
}
