// The table of cases: search, filters, sorting and pages, all kept in the address. And its export.

const PAGE_LENGTH = 100;
const FAILURES = ["mismatch", "crash", "timeout", "error"];
const largest = (values) => values.reduce((a, b) => (b == null || (a != null && a >= b) ? a : b), null);

// Each gives a case's key, from the cells of the backends that are shown. The first order is the one asked for most.
const ORDERS = {
  verdict: { label: "Worst verdict", first: -1, key: (_, cells) => largest(cells.map((cell) => cell.rank + (cell.known ? 0 : 0.5))) },
  case: { label: "Name", first: 1, key: (each) => each.title },
  elements: { label: "Elements", first: -1, key: (each) => each.elements },
  error: { label: "Error against the reference", first: -1, key: (_, cells) => largest(cells.map((cell) => cell.referenceUlp)) },
  speedup: { label: "Lowest speedup", first: 1, key: (_, cells) => -largest(cells.map((cell) => (cell.speedup ? -cell.speedup : null))) || null },
};

function chosenCells(each, query) {
  return each.cells.filter((cell) => cell && (!query.backend || cell.backend === query.backend) && (!query.fired || cell.fired?.includes(query.fired)));
}

function selected(index, query) {
  const terms = (query.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const verdicts = query.verdict === "failing" ? FAILURES : [query.verdict];
  const problems = query.entry ? index.entries[query.entry] ?? [] : query.finding && [query.finding];
  const among = problems ? [...new Set(problems.flatMap((number) => index.problems[number]?.cases ?? []))].map((position) => index.cases[position]) : index.cases;
  const { key, first } = Object.hasOwn(ORDERS, query.sort) ? ORDERS[query.sort] : ORDERS.verdict;
  const direction = query.reverse ? -first : first;
  const keyed = [];
  for (const each of among) {
    if (query.op && !each.ops.includes(query.op)) continue;
    if (query.dtype && !each.dtypes.includes(query.dtype)) continue;
    if (query.model && !each.models.includes(query.model)) continue;
    const cells = chosenCells(each, query);
    if (!cells.length || (query.verdict && !cells.some((cell) => verdicts.includes(cell.verdict)))) continue;
    if (terms.every((term) => each.words.includes(term))) keyed.push([key(each, cells), each]);
  }
  keyed.sort(([a], [b]) => (a === b ? 0 : a == null ? 1 : b == null ? -1 : a < b ? -direction : direction));
  return keyed.map(([, each]) => each);
}

// A spreadsheet runs a cell that starts like a formula, quoted or not.
function csvCell(value) {
  if (value == null || typeof value === "number") return value === Infinity ? "inf" : String(value ?? "");
  return `"${(/^[\s]*[=+\-@＝＋－＠]|^[\t\r\n]/.test(value) ? "'" + value : value).replaceAll('"', '""')}"`;
}

function csv(cases, query) {
  const head = ["case", "title", "inputs", "elements", "models", "backend", "verdict", "known", "reason", "max_ulp", "ref_max_ulp", "speedup"];
  const places = cases.some((each) => each.file != null) ? ["call", "tensor", "module", "source", "kernel", "stage"] : [];
  const rows = cases.flatMap((each) => chosenCells(each, query).map((cell) => [
    each.id, each.title, each.file ?? each.summary, each.elements, each.models.join("; "),
    cell.backend, cell.verdict, cell.known, cell.reason, cell.ulp, cell.referenceUlp, cell.speedup, ...places.map((name) => cell.where?.[name]),
  ]));
  return "\ufeff" + [[...head, ...places], ...rows].map((row) => row.map(csvCell).join(",") + "\r\n").join("");
}

function caseRow(each, backends) {
  const cells = backends.map((n) => {
    const cell = each.cells[n];
    const figures = [cell?.referenceUlp != null && `${figure(cell.referenceUlp)} ULP`, cell?.speedup && `${figure(cell.speedup)}×`];
    return cell ? h("td", { title: cell.reason }, badge(cell.verdict), cell.known && " known", h("span.small.faint", {}, figures.filter(Boolean).join(" · ")), cell.where?.place && h("span.small.place", {}, cell.where.place)) : h("td.faint", {}, "not run");
  });
  const name = h("td", {}, h("a.title", { href: link("case", each.id) }, each.title), h("span.small.faint", {}, each.summary));
  return h("tr", {}, name, h("td.number", {}, each.elements == null ? "–" : count(each.elements)), h("td.number", {}, each.file == null ? count(each.models.length) : "–"), cells);
}

// `fixed` holds the filters that the view itself sets, and `address` makes the view's link from the others.
function caseList(index, query, fixed, address) {
  const results = h("div");
  function change(changes) {
    query = { ...query, page: "", ...changes };
    history.replaceState(null, "", address(query));
    draw();
  }
  function choice(name, label, options, empty = "All") {
    if (name in fixed || !(options.length || query[name])) return null;
    const all = options.some(([value]) => value === query[name]) || !query[name] ? options : [...options, [query[name], query[name]]];
    const entries = [...(empty ? [["", empty]] : []), ...all].map(([value, text]) => h("option", { value, selected: value === query[name] }, text));
    return h("label", {}, label, h("select", { name, change: (event) => change({ [name]: event.target.value }) }, entries));
  }
  function draw() {
    const filters = { ...query, ...fixed };
    const found = selected(index, filters);
    const pages = Math.max(1, Math.ceil(found.length / PAGE_LENGTH));
    const page = Math.min(pages, Math.max(1, parseInt(query.page) || 1));
    const backends = [...index.backends.keys()].filter((n) => !query.backend || index.backends[n] === query.backend);
    const rows = found.slice((page - 1) * PAGE_LENGTH, page * PAGE_LENGTH).map((each) => caseRow(each, backends));
    const problem = query.finding && index.problems[query.finding];
    status.textContent = counted(found.length, "case") + (problem ? ` of one ${problem.verdict} on ${problem.backend}` : query.entry ? " of one entry of the overview" : "") + (pages > 1 ? `, page ${page} of ${pages}` : "");
    [previous.hidden, next.hidden, previous.disabled, next.disabled] = [pages === 1, pages === 1, page === 1, page === pages];
    [previous.onclick, next.onclick] = [-1, 1].map((step) => () => change({ page: page + step }));
    save.onclick = () => download("difftest.csv", csv(found, filters), "text/csv");
    reverse.setAttribute("aria-pressed", Boolean(query.reverse));
    results.replaceChildren(rows.length ? table(["Case", ">Elements", ">Models", ...backends.map((n) => ` ${index.backends[n]}`)], rows, { id: "cases" }) : h("p", {}, "No case passes these filters."));
  }
  const same = (names) => [...names].sort().map((name) => [name, name]);
  const button = (text, click) => h("button", { type: "button", click }, text);
  const status = h("p", { role: "status", id: "count" });
  const [previous, next, save] = ["Previous", "Next", "Export CSV"].map((text) => button(text));
  const reverse = button("Reverse", () => change({ reverse: query.reverse ? "" : "1" }));
  const search = h("input", { type: "search", name: "q", value: query.q, placeholder: index.ops.length ? "op, shape, model, reason or id" : "model, module, stage or reason", input: (event) => change({ q: event.target.value }) });
  const filters = h("div.filters", { role: "search" },
    h("label", {}, "Search (press /)", search),
    choice("backend", "Backend", index.backends.map((name) => [name, name])),
    choice("verdict", "Verdict", [["failing", "any failure"], ...index.verdicts.toReversed().map((name) => [name, name])]),
    choice("op", "Operator", same(index.ops).map(([op]) => [op, short(op)])),
    choice("dtype", "Dtype", same(new Set(index.cases.flatMap((each) => each.dtypes)))),
    choice("model", "Model", same(index.models)),
    choice("fired", "Pass that fired", same(index.passes)),
    choice("sort", "Sort by", Object.entries(ORDERS).map(([name, { label }]) => [name, label]), null),
    reverse,
  );
  draw();
  return [filters, h("div.bar", {}, status, previous, next, save), results];
}
