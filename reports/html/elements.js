// Builds elements and words. Text reaches the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const present = (children) => children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");
const replace = (element, ...children) => element.replaceChildren(...present(children));

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value);
  }
  replace(element, children);
  return element;
}

const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// On a narrow screen, a table of the class "cards" gives each row a block, and each cell its column's name.
function table(heads, rows, attributes = {}) {
  const head = h("thead", {}, h("tr", {}, heads.map((text) => h("th", { scope: "col" }, text))));
  const cell = (content, i) => {
    const element = content?.tagName === "TD" ? content : h("td", {}, content);
    if (typeof heads[i + 1] === "string") element.dataset.label = heads[i + 1];
    return element;
  };
  const row = ([first, ...rest]) => h("tr", {}, h("th", { scope: "row" }, first), rest.map(cell));
  return h("div", { class: "scroll" }, h("table", attributes, head, h("tbody", {}, rows.map(row))));
}

// Whatever is wider than its box says so, since a phone shows no scroll bar.
function markOverflows() {
  for (const box of all(".scroll")) {
    const isMarked = box.previousElementSibling?.classList.contains("overflow"), isWide = box.scrollWidth > box.clientWidth + 1;
    if (isWide && !isMarked) box.before(h("p", { class: "overflow" }, "Scroll sideways for more →"));
    if (!isWide && isMarked) box.previousElementSibling.remove();
    if (isWide || box.scrollHeight > box.clientHeight + 1) box.tabIndex = 0;
  }
}

const prose = (text) => text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? h("code", {}, part) : part));
const grouped = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const some = (names, most = 3) => names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");
const glossary = (terms) => h("p", { class: "terms" }, terms.map(([term, meaning]) => [h("span", {}, h("dfn", {}, term), `: ${meaning}.`), " "]));

// JSON has no non-finite numbers, so they arrive as strings.
const toNumber = (value) => (typeof value === "string" ? Number(value.replace("inf", "Infinity")) : value ?? NaN);

// Nine digits tell any two fp32 numbers apart.
function shown(value, digits = 9) {
  if (typeof value !== "number") return value ?? "–";
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf").toLowerCase();
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  return rounded && (size < 1e-4 || size >= 1e9) ? rounded.toExponential() : String(rounded);
}

function ratioText(ratio, digits = 6) {
  const offset = ratio - 1;
  return offset && Math.abs(offset) < 10 ** (2 - digits) ? `1 ${offset > 0 ? "+" : "−"} ${shown(Math.abs(offset), 2)}` : shown(ratio, digits);
}

function addCopyButton(box) {
  const button = h("button", { type: "button", "aria-label": "Copy the command" }, "Copy");
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(box.firstElementChild);
    try {
      await navigator.clipboard.writeText(box.firstElementChild.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected";
    }
  });
  box.append(button);
  return box;
}
