// Building the page. Whatever comes from a run goes in as a text node, never as markup.

function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(key, value);
    else if (value != null && value !== false) node.setAttribute(key, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return node;
}

function link(view, name, query) {
  const search = String(new URLSearchParams(Object.entries(query ?? {}).filter(([, value]) => value)));
  return `#/${view}${name == null ? "" : "/" + encodeURIComponent(name.toWellFormed())}${search && "?" + search}`;
}

const badge = (verdict) => h(`span.badge.${verdict}`, {}, verdict);
const short = (op) => op.replace(/^aten\./, "").replace(/\.default$/, "");
const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function figure(given) {
  if (given == null) return "–";
  const value = Number(given);
  if (!Number.isFinite(value)) return "∞";
  if (value >= 100 && value < 1e6) return count(Math.round(value));
  return value === 0 || (value >= 0.001 && value < 100) ? String(+value.toPrecision(3)) : value.toExponential(1);
}

// A header that starts with ">" is that of a column of numbers.
function table(headers, rows, attributes = {}) {
  const kinds = headers.map((header) => (header.startsWith(">") ? ".number" : ""));
  const head = headers.map((header, n) => h("th" + kinds[n], { scope: "col" }, header.replace(/^>/, "")));
  const body = rows.map((row) => (row instanceof Node ? row : h("tr", {}, row.map((cell, n) => h("td" + kinds[n], {}, cell)))));
  return h("div.scroll", {}, h("table", attributes, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

function say(text) {
  document.getElementById("said").textContent = text;
}

function download(name, text, type = "text/plain") {
  const address = URL.createObjectURL(new Blob([text], { type }));
  h("a", { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

// A heading, the text, and buttons that copy it and save it.
function listing(title, text, { file, id } = {}) {
  const pre = h("pre", { tabindex: 0, id }, text);
  async function copy(event) {
    const button = event.currentTarget;
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(pre);
      button.textContent = "Selected: press Ctrl+C";
    }
    say(button.textContent);
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
  const save = file && h("button", { type: "button", click: () => download(file, text) }, `Save ${file}`);
  return [h("div.bar", {}, h("h3", {}, title), h("button", { type: "button", click: copy }, "Copy"), save), pre];
}
