// From the address to a view.

function opView(index, op, query) {
  const cases = index.cases.filter((each) => each.ops.includes(op));
  const alone = cases.filter((each) => each.ops.length === 1);
  const means = index.backends.flatMap((backend, n) => {
    const speedups = alone.map((each) => each.cells[n]).filter((cell) => cell?.speedup && !cell.leftOut).map((cell) => Math.log(cell.speedup));
    const mean = Math.exp(speedups.reduce((a, b) => a + b, 0) / speedups.length);
    return speedups.length ? [h("li", {}, `${backend}: ${figure(mean)}× over ${counted(speedups.length, "case")}`)] : [];
  });
  return [
    h("h1", { tabindex: -1 }, op, " ", h("span.faint", {}, counted(cases.length, "case"), cases.length > alone.length && `, ${alone.length ? count(cases.length - alone.length) : "all"} of them chains`)),
    means.length > 0 && h("ul.facts", { "aria-label": "Mean speedups" }, means),
    h("div.columns", {}, errorChart(index, cases), speedChart(index, alone.length ? alone : cases)),
    caseList(index, query, { op }, (changed) => link("op", op, changed)),
  ];
}

const VIEWS = {
  cases: (index, _, query) => [h("h1", { tabindex: -1 }, "Cases"), caseList(index, query, {}, (changed) => link("cases", null, changed))],
  op: opView,
  case: caseView,
};
const WRITTEN = ["overview", "models", "passes", "run"];
let visits = 0;

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

async function show(moveFocus) {
  const visit = ++visits;
  // A bare id is a link to that case.
  const [, path, search] = /^([^?]*)\??(.*)$/.exec(location.hash.replace(/^#([0-9a-f]{16})$/, "#/case/$1"));
  const [, name, argument = ""] = path.split("/");
  const view = Object.hasOwn(VIEWS, name) || WRITTEN.includes(name) ? name : "overview";
  const drawn = document.getElementById("view");
  const content = WRITTEN.includes(view) ? [] : await VIEWS[view](await loadIndex(), decoded(argument), Object.fromEntries(new URLSearchParams(search)));
  if (visit !== visits) return;
  for (const node of drawn.querySelectorAll(".js-plotly-plot")) Plotly.purge(node);
  drawn.replaceChildren(h("div", {}, content));
  const current = WRITTEN.includes(view) ? document.getElementById(view) : drawn;
  for (const section of document.querySelectorAll("main > section")) section.hidden = section !== current;
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
  if (moveFocus) {
    scrollTo(0, 0);
    current.querySelector("h1").focus();
  }
}

function offerThemes() {
  const [button, root] = [document.getElementById("theme"), document.documentElement];
  const system = matchMedia("(prefers-color-scheme: dark)");
  const other = () => ((root.dataset.theme ?? (system.matches ? "dark" : "light")) === "dark" ? "light" : "dark");
  const relabel = () => (button.textContent = other() === "dark" ? "Dark" : "Light");
  const redraw = () => (relabel(), show(false));
  button.onclick = () => ((root.dataset.theme = other()), redraw());
  system.onchange = redraw;
  button.hidden = false;
  relabel();
}

addEventListener("hashchange", () => show(true));
addEventListener("keydown", async (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  if (!document.querySelector("#view:not([hidden]) input")) {
    history.pushState(null, "", link("cases"));
    await show(false);
  }
  document.querySelector("#view input").focus();
});
offerThemes();
show(false);
