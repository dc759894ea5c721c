// Keeps the page in step with its address, which holds the filters and whatever the panel shows.

const MOST_OPEN_FINDINGS = 20;
const form = byId("filters"), panel = byId("panel");
let byGroup = [], drawnFor = null, panelTurn = 0;

function filterFindings() {
  const found = new Set(byGroup.flat().flatMap((entry) => entry.findings));
  const blocks = [...document.querySelectorAll("#findings details.group")];
  let listed = 0;
  for (const block of blocks) {
    const findings = [...block.querySelectorAll(".finding")];
    for (const finding of findings) finding.hidden = !found.has(Number(finding.dataset.finding));
    const count = findings.filter((finding) => !finding.hidden).length;
    block.querySelector(".count").textContent = `${grouped(count)} finding${count === 1 ? "" : "s"}`;
    block.hidden = !count;
    listed += count;
    block.open = listed === count || listed <= MOST_OPEN_FINDINGS;
  }
  byId("no-findings").hidden = !blocks.length || listed > 0;
}

// Advice and what was not judged are summaries of an implementation, so only that filter applies to them.
function filterSummaries(impl) {
  for (const jobs of document.querySelectorAll(".jobs")) jobs.hidden = Boolean(impl) && jobs.dataset.impl !== impl;
  for (const section of document.querySelectorAll("#advice, #not-judged")) {
    const parts = [...section.querySelectorAll("[data-impl]")];
    for (const part of parts) part.hidden = Boolean(impl) && part.dataset.impl !== impl;
    section.hidden = parts.every((part) => part.hidden);
  }
}

async function drawPage() {
  const chosen = filters(), matches = matcher(chosen);
  if (drawnFor === addressOf(chosen)) return;
  drawnFor = addressOf(chosen);
  for (const name of FILTERS) form.elements[name].value = chosen[name];
  byGroup = casesOf.map((own) => [...own.values()].filter(matches));
  const count = byGroup.reduce((sum, entries) => sum + entries.length, 0);
  byId("shown").textContent = `${count < cases.length ? `${grouped(count)} of ` : ""}${grouped(cases.length)} cases`;
  filterFindings();
  filterSummaries(chosen.impl);
  drawMatrices(byGroup);
  await drawParity(byGroup, false);
}

async function drawPanel() {
  const turn = ++panelTurn, content = await panelFor(state(), Math.min(innerWidth - 56, 720));
  if (turn !== panelTurn) return;
  if (!content) return panel.close();
  byId("panel-title").textContent = content[0];
  byId("panel-body").replaceChildren(h("div", {}, content[1]));
  if (!panel.open) panel.showModal();
  panel.scrollTop = 0;
  byId("panel-title").focus();
}

async function draw() {
  document.body.ariaBusy = "true";
  await Promise.all([drawPage(), drawPanel()]);
  document.body.ariaBusy = "false";
}

// Unlike setting the hash, this never scrolls.
function go(values) {
  if (addressOf(values) !== (location.hash || "#")) history.pushState(null, "", addressOf(values));
  draw();
}

const choices = {
  impl: [...index.groups].sort((a, b) => a.localeCompare(b, "en", { numeric: true })).map((label) => [label, label]),
  norm: index.norms,
  dtype: [...new Set(index.cases.dtype)].sort().map((dtype) => [dtype, dtype]),
  status: ["any failure", ...Object.keys(index.glyphs)].map((status) => [status, status]),
};
for (const name of FILTERS) form.elements[name].append(...choices[name].map(([value, text]) => h("option", { value }, text)));
form.hidden = "unused" in form.dataset;
form.addEventListener("change", () => go(Object.fromEntries(new FormData(form))));
form.addEventListener("reset", () => go({}));
byId("parity-choice").addEventListener("change", () => drawParity(byGroup, true));
document.querySelectorAll(".command").forEach(addCopyButton);

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-open]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go({ ...Object.fromEntries(new URLSearchParams(link.hash.slice(1))), ...filters() });
});
byId("panel-close").addEventListener("click", () => go(filters()));
panel.addEventListener("click", (event) => {
  const box = panel.getBoundingClientRect();
  const isOutside = event.clientX < box.left || event.clientX > box.right || event.clientY < box.top || event.clientY > box.bottom;
  if (event.target === panel && isOutside) go(filters());
});
panel.addEventListener("cancel", () => go(filters()));
addEventListener("hashchange", draw);
draw();
