// A model's page.

const moduleName = (module) => (module == null ? "(no module)" : module || "(model)");
const LINES_AROUND = 6;

// Each node has the worst of its own layers and of those below it.
function moduleNodes(layers, blamed, verdict, verdicts) {
  const node = (name, path) => ({ name, path, children: new Map(), errors: [null, null], rank: 0 });
  const root = node(moduleName(""), "");
  function lineage(module) {
    const names = module === "" ? [] : module == null ? [moduleName(null)] : module.split(".");
    const nodes = [root];
    for (const [n, name] of names.entries()) {
      const { children } = nodes.at(-1);
      if (!children.has(name)) children.set(name, node(name, module && names.slice(0, n + 1).join(".")));
      nodes.push(children.get(name));
    }
    return nodes;
  }
  for (const layer of layers) {
    for (const each of lineage(layer.module)) {
      each.errors[+layer.backward] = Math.max(each.errors[+layer.backward] ?? 0, layer.error);
      each.rank = Math.max(each.rank, verdicts.indexOf(layer.verdict));
    }
  }
  // A fault of an earlier stage leaves every kernel right, so the result's own place counts too.
  const wrong = blamed != null ? { module: blamed, verdict } : layers.find((layer) => layer.verdict === "mismatch");
  const path = wrong ? lineage(wrong.module) : [];
  for (const each of path) each.rank = Math.max(each.rank, verdicts.indexOf(wrong.verdict));
  return { root, path };
}

function moduleTree(layers, blamed, verdict, verdicts) {
  const { root, path } = moduleNodes(layers, blamed, verdict, verdicts);
  const passes = layers.some((layer) => layer.backward) ? ["Forward", "Backward"] : ["Forward"];
  function draw(node, level) {
    const isWrong = node === path.at(-1);
    const attributes = { "data-module": node.path, "aria-current": isWrong && "true", style: `--level: ${level}` };
    const cells = [h("span.name", { title: node.path }, node.name, isWrong && h("span.alarm", {}, " ← here")), passes.map((_, n) => h("span.number", {}, figure(node.errors[n]))), h("span", {}, badge(verdicts[node.rank]))];
    if (!node.children.size) return h("div.row", attributes, cells);
    return h("details", { open: node === root || path.includes(node) }, h("summary.row", attributes, cells), [...node.children.values()].map((child) => draw(child, level + 1)));
  }
  const head = h("div.row.head", {}, h("span.name", {}, "Module"), passes.map((name) => h("span.number", {}, name)), h("span", {}, "Verdict"));
  const tree = h("div.tree", { tabindex: 0 }, head, draw(root, 0));
  // Once it has a size, its wrong module is brought into view.
  const shown = new ResizeObserver(() => {
    if (!tree.clientHeight) return;
    tree.scrollTop = (tree.querySelector("[aria-current]")?.offsetTop ?? 0) - tree.clientHeight / 2;
    shown.disconnect();
  });
  shown.observe(tree);
  return h("div", {}, h("h3", {}, "Modules ", h("span.faint", {}, "with the largest error in each, in epsilons")), tree);
}

// With its neighbours, if it is a line of the model's own file.
function sourceLine({ where, source_text: text }, each, program) {
  const [, file, digits] = /^(.*):(\d+)$/s.exec(where?.source ?? "") ?? [];
  if (!text || !file) return null;
  const [at, all] = [Number(digits), program.split(/\r\n|\r|\n/)];
  const isOwn = file === each.file && all[at - 1]?.trim() === text;
  const first = isOwn ? Math.max(1, at - LINES_AROUND) : at;
  const lines = isOwn ? all.slice(first - 1, at + LINES_AROUND) : [text];
  const numbered = lines.map((line, n) => [h("span.faint", {}, `${first + n}`.padStart(digits.length + 1), first + n === at ? " ▶ " : "   "), first + n === at ? h("mark", {}, line) : line, "\n"]);
  return h("div.source", {}, h("div.bar", {}, h("h3", {}, "The source line ", h("span.faint", {}, `${file.split("/").at(-1)}:${at}`))), h("pre", { tabindex: 0 }, numbered));
}

// Drawn when it is first opened, since a chart needs its width.
function onDemand(name, open, summary, draw) {
  const node = h(name, { open }, h("summary", {}, summary));
  const fill = () => node.open && node.children.length === 1 && node.append(h("div", {}, draw()));
  node.addEventListener("toggle", fill);
  fill();
  return node;
}

function modelFacts(r) {
  const facts = [
    r.kernels_judged != null && `${counted(r.kernels_judged, "kernel")} judged, ${count(r.kernels_unjudged ?? 0)} not judged`,
    r.graphs != null && counted(r.graphs, "graph"), r.graph_breaks != null && counted(r.graph_breaks, "graph break"), r.calls && counted(r.calls, "call"),
    r.speedup && r.backend !== "eager" && `speedup ${figure(r.speedup)}×${r.speedup_low ? `, ${figure(r.speedup_low)} to ${figure(r.speedup_high)}` : ""}`,
  ];
  return h("ul.facts", {}, facts.filter(Boolean).map((fact) => h("li", {}, fact)));
}

function backendPanel(index, each, detail, r, open) {
  const { where, profile } = r.more;
  const code = r.verdict !== "match" && Object.hasOwn(detail.code, r.backend) && detail.code[r.backend];
  const codeTitle = !code.kernel ? `From ${r.backend}` : code.kernel === r.where?.kernel ? "The first wrong kernel" : `The first wrong kernel on ${code.values} values, ${code.kernel}`;
  const layers = (r.layers ?? []).map((layer) => ({ ...layer, error: layer.error ?? Infinity }));
  const blamed = r.where?.module;
  const kernelsAreRight = r.verdict === "mismatch" && layers.length > 0 && !layers.some((layer) => layer.verdict === "mismatch");
  const heading = h("h2", {}, badge(r.verdict), " ", r.backend, " ", h("span.faint", {}, `on ${r.values} values`));
  return onDemand("details.panel.inside", open, heading, () => [
    r.reason && h("p.prose", {}, r.reason),
    modelFacts(r),
    h("dl.where", {}, Object.entries(where).filter(([label]) => label !== "line").map(([label, text]) => [h("dt", {}, label), h("dd", {}, text)])),
    h("div.columns", {}, sourceLine(r, each, detail.program), code && h("div.kernel", {}, listing(codeTitle, code.text))),
    layers.length > 0
      ? [
        h("div.columns", {}, depthChart(layers, blamed), moduleTree(layers, blamed, r.verdict, index.verdicts)),
        h("p.small.faint", {}, kernelsAreRight && "No kernel that was judged is wrong on what it read. ", "Each kernel is judged on its own inputs, so errors do not add up with depth. Where terms cancel, a large error can still be rounding."),
      ]
      : h("p.faint", {}, "No errors by module were recorded for this result."),
    profile && onDemand("details.evidence", false, `The errors of ${profile.tensor}, of shape [${profile.shape.join(", ")}]`, () => errorDetails(profile)),
  ]);
}

function modelView(index, each, detail, results, findings) {
  const rank = (r) => index.verdicts.indexOf(r.verdict);
  const telling = results.filter((r) => !["skipped", "unsupported"].includes(r.verdict) || Object.hasOwn(detail.code, r.backend));
  // Each backend's worst result, the worst first, and eager after its equals.
  const ordered = telling.toSorted((a, b) => rank(b) - rank(a) || (a.backend === "eager") - (b.backend === "eager"));
  const worst = ordered.filter((r) => r === ordered.find(({ backend }) => backend === r.backend));
  return [
    h("h1", { tabindex: -1 }, each.title, " ", h("span.faint", {}, each.file ? "a whole model" : each.summary)),
    h("ul.facts", {}, h("li", {}, h("code", {}, each.id)), h("li", {}, each.mode), detail.checkable && h("li", {}, each.file)),
    worst.map((r, n) => backendPanel(index, each, detail, r, n === 0 || FAILURES.includes(r.verdict))),
    firedLists(each),
    findings,
    h("h2", {}, "Verdicts"), verdictTable(results),
    timingTable(results),
    h("div.columns", {},
      h("div", {}, listing(each.file ? "The model" : "The graph", detail.program.trimEnd(), { id: "model" })),
      detail.checkable && h("div", {}, listing("Check this model again", rerunCommand(index.rerun, each, detail), { id: "rerun" })),
    ),
  ];
}
