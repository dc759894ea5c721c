// Keeps the page in step with its address, and remembers the reader's place in each entry of the history.

const form = byId("filters"), panel = byId("panel"), drawnFor = {};
let turn = 0, parity = null;

// Returns whether a part of the page must be drawn again, given what it depends on.
function hasChanged(part, ...inputs) {
  const key = JSON.stringify(inputs), was = drawnFor[part];
  drawnFor[part] = key;
  return key !== was;
}

const foldsOf = (view, pattern) => FOLDS.map((name) => view[name].filter((key) => pattern.test(key)));

async function drawSelection(view) {
  const chosen = pick(view, FILTERS), selected = cases.filter(matcher(chosen)), grouping = groupBy(selected, (entry) => entry.group);
  const byGroup = index.groups.map((_, group) => grouping.get(group) ?? []);
  for (const name of FILTERS) form.elements[name].value = chosen[name];
  byId("shown").textContent = `${selected.length < cases.length ? `${grouped(selected.length)} of ` : ""}${plural(cases.length, "case")}`;
  replace(byId("outcomes"), badges(selected));
  for (const fold of all("#notices, #implementations")) fold.open = isOpen(fold.dataset.fold, "usuallyOpen" in fold.dataset, view);
  drawBanner(chosen, selected);
  drawMatrices(byGroup);
  await drawSummaries(chosen, byGroup);
}

function drawPanel(content, isAnother) {
  if (!content) return panel.close();
  const place = isAnother ? history.state?.panel ?? 0 : panel.scrollTop;
  byId("panel-title").textContent = content[0];
  replace(byId("panel-body"), content[1]);
  if (!panel.open) panel.showModal();
  completeLinks();
  markOverflows();
  panel.scrollTop = place;
  const followed = isAnother && all("a[data-view]", panel).find((link) => link.dataset.view === history.state?.followed);
  (followed || byId("panel-title")).focus({ preventScroll: true });
}

async function draw() {
  document.body.ariaBusy = "true";
  const own = ++turn, { values: view, ignored } = readAddress(), chosen = pick(view, FILTERS), named = pick(view, PANEL);
  const [choice, content] = await Promise.all([chooseParity(view), panelFor(view, Math.min(innerWidth - 56, 720))]);
  if (own !== turn) return;
  parity = choice;
  const unknown = [...ignored, ...choice.ignored], set = [choice.group, choice.set?.title, choice.baseline?.label];
  byId("address-trouble").hidden = !unknown.length;
  byId("address-trouble").textContent = `This report has nothing for ${unknown.join(", ")}, so that part of the address is ignored.`;
  const selection = hasChanged("selection", chosen, innerWidth, foldsOf(view, /^(?!layer-|stack-|output-)/)) && drawSelection(view);
  if (hasChanged("parity", chosen, innerWidth, set)) drawParity(choice, view);
  if (hasChanged("heat", set, innerWidth, pick(view, HEAT), foldsOf(view, /^layer-/))) drawHeat(choice.set, choice.baseline, view);
  const isAnother = hasChanged("subject", { ...named, listed: "" });
  if (hasChanged("panel", named, chosen, innerWidth)) drawPanel(content, isAnother);
  await selection;
  drawSectionLinks();
  completeLinks();
  markOverflows();
  if (own === turn) document.body.ariaBusy = "false";
}

// A selector for the element that has the focus, which also finds its successor once the page is drawn again.
function focusedSelector() {
  const focused = document.activeElement, holder = focused?.closest("[id]");
  if (!holder || panel.open) return null;
  const within = `#${CSS.escape(holder.id)}`;
  if (focused === holder) return within;
  return focused.dataset.view ? `${within} a[data-view="${CSS.escape(focused.dataset.view)}"]` : `${within} ${focused.tagName}`;
}

function rememberPlace(followed = history.state?.followed, focused = history.state?.focused) {
  if (document.body.ariaBusy !== "true") history.replaceState({ page: scrollY, panel: panel.scrollTop, followed, focused }, "");
}

// A new entry in the history. Unlike setting the hash, this never scrolls.
async function go(values, followed) {
  rememberPlace(followed, focusedSelector());
  if (addressOf(values) !== (location.hash || "#")) history.pushState({ page: scrollY }, "", addressOf(values));
  await draw();
}

// A change to the view that is too small for an entry of its own.
async function amend(values) {
  history.replaceState(history.state, "", addressOf(values));
  await draw();
}

async function arrive() {
  await draw();
  if (history.state?.page != null) scrollTo(0, history.state.page);
  else if (state().at === "parity") byId("parity").scrollIntoView();
  if (!panel.open && history.state?.focused) document.querySelector(history.state.focused)?.focus({ preventScroll: true });
}

const shownParity = () => (parity.set ? { parity: index.groups[parity.group], set: parity.set.title } : {});

// A comparison that the reader chose stays for as long as the filters leave a case of it. Without filters, the page chooses anew.
function changeFilters(chosen) {
  const stays = parity.set && isSelected(parity.set, matcher(chosen)) && Object.values(chosen).some(Boolean);
  go({ ...state(), ...(stays ? {} : cleared(PARITY, "param")), ...chosen, at: "" });
}

const withParity = (values) => ({ ...state(), ...shownParity(), at: "parity", ...values });

// Another implementation keeps the gradients and the baseline, if it has them too.
async function changeImplementation(label) {
  const sets = await setsOf(index.groups.indexOf(label));
  const set = sets.find((each) => each.title === parity.set.title && isSelected(each, matcher(state())));
  changeSet(set, label);
}

function changeSet(set, label = index.groups[parity.group]) {
  const { baseline } = state(), stays = set && baselineOf(set, baseline).label === baseline;
  go(withParity({ parity: label, set: set?.title ?? "", baseline: stays ? baseline : "", param: "" }));
}

// Drawing again replaces the element that had the focus, so its successor gets it.
async function keepingFocus(selector, change) {
  await change;
  document.querySelector(selector)?.focus({ preventScroll: true });
}

function onClick(event) {
  const link = event.target.closest("a[data-view]"), row = event.target.closest("tr[data-param]");
  const fold = event.target.closest("button[data-fold]") ?? event.target.closest("[data-fold] > summary")?.parentElement;
  if (link) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const named = Object.fromEntries(new URLSearchParams(link.dataset.view));
    go({ ...state(), ...cleared(PANEL), ...named }, link.dataset.view).then(() => named.at && byId(named.at).scrollIntoView());
  } else if (fold) {
    const key = fold.dataset.fold, isDetails = fold.tagName === "DETAILS", isNowOpen = isDetails ? !fold.open : fold.ariaExpanded !== "true";
    event.preventDefault();
    if (isDetails) fold.open = isNowOpen;
    const values = key.startsWith("layer-") ? { ...withFold(key, isNowOpen), ...shownParity(), at: "parity" } : withFold(key, isNowOpen);
    keepingFocus(`[data-fold="${CSS.escape(key)}"]${isDetails ? " > summary" : ""}`, amend(values));
  } else if (row) {
    keepingFocus(`tr[data-param="${CSS.escape(row.dataset.param)}"] button`, amend(withParity({ param: row.dataset.param })));
  }
}

const closePanel = () => go({ ...state(), ...cleared(PANEL) });

function onPanelClick(event) {
  const box = panel.getBoundingClientRect();
  const isOutside = event.clientX < box.left || event.clientX > box.right || event.clientY < box.top || event.clientY > box.bottom;
  if (event.target === panel && isOutside) closePanel();
}

const on = (id, type, listener) => byId(id).addEventListener(type, (event) => listener(event.target, event));

for (const name of FILTERS) form.elements[name].append(...choices[name].map(([value, text]) => h("option", { value }, text)));
for (const fold of all("#notices[open], #implementations[open]")) fold.dataset.usuallyOpen = "";
form.hidden = "unused" in form.dataset;
all(".command").forEach(addCopyButton);
on("filters", "change", () => changeFilters(Object.fromEntries(new FormData(form))));
on("filters", "reset", () => changeFilters(cleared(FILTERS)));
on("parity-impl", "change", ({ value }) => changeImplementation(value));
on("parity-set", "change", ({ value }) => changeSet(parity.sets.find(({ title }) => title === value)));
on("parity-base", "change", ({ value }) => go(withParity({ baseline: value })));
on("heat-when", "change", ({ value }) => go(withParity({ when: value })));
on("heat-only", "change", ({ checked }) => go(withParity({ only: checked && "differing" })));
on("heat-name", "input", ({ value }) => amend(withParity({ name: value })));
on("panel-close", "click", closePanel);
on("panel", "cancel", closePanel);
on("panel", "click", (_, event) => onPanelClick(event));
document.addEventListener("click", onClick);
document.addEventListener("scrollend", () => rememberPlace(), true);
addEventListener("pagehide", () => rememberPlace());
addEventListener("resize", () => hasChanged("width", innerWidth) && draw());
addEventListener("hashchange", arrive);
history.scrollRestoration = "manual";
arrive();
