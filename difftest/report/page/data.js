// The run's data, which payload.py packs. Each part is opened when it is first needed.

const opened = new Map();

function once(key, make) {
  if (!opened.has(key)) opened.set(key, make());
  return opened.get(key);
}

function unpack(name) {
  const text = atob(document.getElementById(`data-${name}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

const loadJson = (name) => once(name, () => unpack(name).json());
const number = (value) => (value == null ? null : Number(value));

function loadIndex() {
  return once("cases", async () => {
    const index = await unpack("index").json();
    index.cases = index.cases.map(([id, name, mode, ops, models, dtypes, summary, elements, cells, file, fired], position) => {
      ops = ops.map((op) => index.ops[op]);
      models = models.map((model) => index.models[model]);
      cells = cells.map((cell, n) => {
        if (!cell) return null;
        const [rank, ulp, referenceUlp, speedup, leftOut, known, reason, where] = cell;
        const [backend, verdict] = [index.backends[n], index.verdicts[rank]];
        return { backend, verdict, rank, ulp: number(ulp), referenceUlp: number(referenceUlp), speedup, leftOut, known, reason, where, fired: fired[n]?.map((name) => index.passes[name]) };
      });
      const title = (name ?? ops.map(short).join(" → ")) + (mode === "train" ? " (train)" : "");
      const words = [id, name, mode, ...ops, summary, ...models, file, ...cells.flatMap((cell) => [cell?.reason, cell?.where?.place, cell?.where?.line])].join("\n").toLowerCase();
      return { id, position, title, mode, file, ops, models, dtypes, summary, elements, cells, words };
    });
    index.byId = new Map(index.cases.map((each) => [each.id, each]));
    return index;
  });
}

async function loadDetail(index, { position }) {
  const detail = (await loadJson(`parcel-${Math.floor(position / index.parcel)}`))[position % index.parcel];
  const named = (values, at) => ({ ...Object.fromEntries(index.fields.map((field, n) => [field, values[n]])), more: detail.more?.[at] });
  return { ...detail, results: detail.results.map(named) };
}
