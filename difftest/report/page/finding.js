// What triage made of a failure.

function findingPanel(finding, problem, number, each) {
  const { blame, reproducer, files, reduction } = finding;
  const answers = new Map([[true, "fails"], [false, "right"], [null, "does not decide"]]);
  const experiments = finding.experiments.map(({ name, fails, result }) => [name, h(fails ? "span.alarm" : "span", { title: result }, answers.get(fails))]);
  const state = reproducer.needs_card ? "It is CUDA code for a simulated finding, and is not yet confirmed on a card:"
    : reproducer.confirmed ? "Triage ran it, and it shows the bug:" : "Triage ran it, and it did not show the bug:";
  const script = files["repro.py"]
    ? [listing("Reproducer", files["repro.py"], { file: "repro.py", id: `repro-${finding.id}` }), h("p", {}, state), h("pre", { tabindex: 0 }, reproducer.output)]
    : [h("h3", {}, "Reproducer"), h("p", {}, reproducer.problem ? `There is none: ${reproducer.problem}.` : "confirmed" in reproducer ? `It is too long to show. See findings/${finding.id}/repro.py.` : "There is none.")];
  const source = finding.like ? [". Its blame and files are those of ", h("code", {}, finding.like)] : problem.first !== each.id && [files["reduced.prog"] ? ", reduced from " : ", and was triaged on ", h("a", { href: link("case", problem.first) }, "another case")];
  return h("section.panel.finding", {},
    h("h2", {}, badge(finding.verdict), " ", finding.title),
    h("p.faint", {}, h("code", {}, finding.id), " explains ", h("a", { href: link("cases", null, { finding: String(number) }) }, counted(problem.cases.length, "case")), source, ". Its cause is ", h("code", {}, finding.cause), "."),
    h("div.columns", {},
      h("div", {},
        h("h3", {}, "Blame"), h("p.prose", {}, h("strong", {}, blame.stage), ": ", blame.detail),
        finding.needs.length > 0 && [h("h3", {}, "It happens"), h("ul.notes", {}, finding.needs.map((need) => h("li", {}, need)))],
        files["reduced.prog"] && listing(reduction.finished ? "Reduced program" : "Program, not fully reduced", files["reduced.prog"], { file: "reduced.prog" }),
        h("p.faint.prose", {}, finding.reason),
        experiments.length > 0 && h("details", {}, h("summary", {}, counted(experiments.length, "experiment")), table(["Experiment", "Result"], experiments)),
        files["issue.md"] && h("details", {}, h("summary", {}, "Draft of a bug report"), listing("issue.md", files["issue.md"], { file: "issue.md" })),
      ),
      h("div", {}, script),
    ),
  );
}
