// A case's page.

const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

// It carries the program, so that it works without the traces, unless the program's values are in files beside them.
function rerunCommand({ options, programs, traces }, each, { program, whole }) {
  if (each.file != null) return ["difftest", "check", each.file, "--mode", each.mode, ...options].map(shellWord).join(" ");
  const run = (...words) => ["difftest", "run", ...words, ...options, ...programs].map(shellWord).join(" ");
  if (!whole || /\bdata=['"]/.test(program)) return run(...traces, "--case", each.id);
  return `printf '%s\\n' ${program.trim().split("\n").map(shellWord).join(" \\\n  ")} |\n${run("--traces", "-")}`;
}

function verdictTable(results) {
  const rows = results.flatMap((r) => {
    const marks = [r.known && `known as ${r.known}`, r.flaky && "flaky", r.cached && "cached", (r.constrained ?? 1) < 1 && `${Math.floor(100 * r.constrained)}% constrained`].filter(Boolean).join(", ");
    const reason = [r.reason, r.backend === "eager" && r.weak && `The case is weak: ${r.weak}.`].filter(Boolean).join(" ");
    const figures = [r.max_abs, r.max_rel, r.max_ulp, r.ref_max_ulp].map((value) => h("td.number", {}, figure(value)));
    const row = h(reason ? "tr.joined" : "tr", {}, h("th", { scope: "row" }, r.backend), h("td", {}, r.values), h("td", {}, badge(r.verdict), " ", h("span.small.faint", {}, marks)), figures);
    return reason ? [row, h("tr.reason", {}, h("td"), h("td", { colspan: 6 }, reason))] : [row];
  });
  return table(["Backend", "Values", "Verdict", ">Abs. from eager", ">Rel. from eager", ">ULP from eager", ">ULP from reference"], rows, { id: "verdicts" });
}

function timingTable(results) {
  const timed = [...new Map(results.filter((r) => r.time_us).map((r) => [r.backend, r])).values()];
  const onGpu = timed.some((r) => r.device_time_us);
  const rows = timed.map((r) => [
    r.backend, figure(r.time_us), figure(r.eager_time_us), r.speedup ? `${figure(r.speedup)}×` : "–",
    r.speedup ? `${figure(r.speedup_low)} to ${figure(r.speedup_high)}` : "–",
    ...(onGpu ? [figure(r.device_time_us), figure(r.eager_device_time_us), r.kernel_speedup ? `${figure(r.kernel_speedup)}×` : "–"] : []),
    figure(r.gb_per_s), r.compile_s?.toFixed(2) ?? "–",
    [r.executed_as, r.overhead_only && "call overhead only", r.cpu_nodes && `on the CPU: ${r.cpu_nodes.join(" ")}`, r.dense_copies && "on dense copies", r.cached && "cached"].filter(Boolean).join(", "),
  ]);
  const headers = ["Backend", ">µs", ">Eager µs", ">Speedup", ">95% interval", ...(onGpu ? [">GPU µs", ">Eager GPU µs", ">Kernel speedup"] : []), ">GB/s", ">Compile s", "Work"];
  return rows.length > 0 && [h("h2", {}, "Speed"), table(headers, rows, { id: "timings" })];
}

function firedLists({ cells }) {
  const rows = cells.filter((cell) => cell?.fired).map(({ backend, fired }) => {
    const chips = fired.map((name) => h("li", {}, h("a", { href: link("cases", null, { backend, fired: name }) }, name)));
    return h("tr", {}, h("th", { scope: "row" }, backend), h("td", {}, chips.length ? h("ul.facts", {}, chips) : h("span.faint", {}, "None")));
  });
  return rows.length > 0 && [h("h2", {}, "Passes that fired"), table(["Backend", "Passes and patterns"], rows, { id: "fired" })];
}

// Eager's text, then the notes that other backends add.
function ranAs(results) {
  const first = results[0]?.ran_as ?? "";
  const added = results.flatMap((r) => (r.ran_as ?? "").split("\n").filter((line) => line.startsWith("# ") && !first.includes(line)).map((line) => `# ${r.backend}: ${line.slice(2)}`));
  const text = [first, ...new Set(added)].filter(Boolean).join("\n");
  return text && [h("h3", {}, "Ran as"), h("pre", { tabindex: 0 }, text)];
}

function errorDetails(profile) {
  const worst = profile.worst.map((e) => [`[${e.index.join(", ")}]`, e.got, e.eager ?? "–", e.reference, figure(e.ulp === "inf" ? Infinity : e.ulp)]);
  return [h("div.columns", {}, histogram(profile), errorMap(profile)), h("h3", {}, "The worst elements"), table(["Index", ">Got", ">Eager", ">Reference", ">ULP"], worst)];
}

function evidence({ backend, code, profile }) {
  return (profile || code) && h("section.evidence", {},
    h("h2", {}, backend, " ", profile && h("span.faint", {}, `${profile.tensor}, of shape [${profile.shape.join(", ")}]`)),
    profile && errorDetails(profile),
    code && h("details", {}, h("summary", {}, "Generated code"), listing(`From ${backend}`, code)),
  );
}

async function caseView(index, id) {
  const each = index.byId.get(id);
  if (!each) return [h("h1", { tabindex: -1 }, "No such case"), h("p", {}, `This run has no case ${id}.`)];
  const [detail, findings] = await Promise.all([loadDetail(index, each), loadJson("findings")]);
  const results = detail.results.toSorted((a, b) => index.backends.indexOf(a.backend) - index.backends.indexOf(b.backend));
  const problems = [...index.problems.entries()].filter(([, problem]) => problem.cases.includes(each.position));
  const panels = problems.filter(([, problem]) => problem.id).map(([number, problem]) => findingPanel(findings[problem.id], problem, number, each));
  if (each.file != null) return modelView(index, each, detail, results, panels);
  const elsewhere = problems.filter(([, problem]) => !detail.shown.some(({ backend }) => backend === problem.backend));
  const models = Object.entries(detail.models).sort(([, a], [, b]) => b - a);
  const chips = (entries) => h("ul.facts", {}, entries.map(([model, calls]) => h("li", {}, h("a", { href: link("cases", null, { model }) }, model), calls > 1 && ` ×${count(calls)}`)));
  return [
    h("h1", { tabindex: -1 }, each.title, " ", h("span.faint", {}, each.summary)),
    h("ul.facts", {}, h("li", {}, h("code", {}, each.id)), each.ops.map((op) => h("li", {}, h("a", { href: link("op", op) }, op)))),
    h("h2", {}, "Verdicts"), verdictTable(results),
    h("p.small.faint", {}, "Where terms cancel, many ULP can still be rounding: each element has its own allowance around the reference."),
    panels,
    detail.shown.map(evidence),
    elsewhere.map(([, problem]) => h("p", {}, `For ${problem.backend}, the code and the charts of errors are with `, h("a", { href: link("case", problem.first) }, "this finding's worst case"), ".")),
    timingTable(results),
    firedLists(each),
    h("div.columns", {},
      h("div", {}, listing("Program, as recorded", detail.program.trim()), ranAs(results)),
      h("div", {}, listing("Run this case again", rerunCommand(index.rerun, each, detail), { id: "rerun" })),
    ),
    models.length > 0 && [h("h3", {}, "Models"), chips(models.slice(0, 12)), models.length > 12 && h("details", {}, h("summary", {}, `${models.length - 12} more`), chips(models.slice(12)))],
  ];
}
