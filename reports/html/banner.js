// The top of the page: the verdict on the cases that the filters leave, and the way to each section.

const FILTER_WORDS = { impl: (name) => name, norm: (norm) => `${normTitles.get(norm)} norm`, dtype: (dtype) => dtype, status: (status) => `status ${status}` };

const scopeOf = (chosen) => FILTERS.filter((name) => chosen[name]).map((name) => FILTER_WORDS[name](chosen[name])).join(", ");

function outcomeOf(entries) {
  const count = (status) => entries.filter(STATUSES[status]).length;
  const failed = count("new failure"), known = count("known"), unjudged = count("not judged"), judged = entries.length - unjudged;
  const besides = present([known > 0 && plural(known, "known failure"), unjudged > 0 && `${grouped(unjudged)} not judged`]).join(" and ");
  let words = `${known ? "no new failure" : "no failure"} in ${plural(judged, "judged case")}`;
  if (failed) words = `${grouped(failed)} of ${plural(judged, "judged case")} failed`;
  if (!judged) words = entries.length ? "no case was judged" : "there is no such case";
  return { words: besides ? `${words}, with ${besides}` : words, mood: failed ? "bad" : !judged || count("skip") ? "partial" : "good" };
}

function drawBanner(chosen, selected) {
  const scope = scopeOf(chosen), banner = byId("filtered-verdict"), { words, mood } = outcomeOf(selected);
  banner.hidden = !scope;
  banner.className = mood;
  banner.textContent = scope && `${scope}: ${words}.`;
  for (const line of all(".scope")) line.textContent = scope && `Only ${scope}`;
}

// The buttons are made once, so that one keeps the focus when the page is drawn again.
const sectionLinks = all("main h2").map((heading) => {
  const button = h("button", { type: "button" }, heading.textContent);
  heading.tabIndex = -1;
  button.addEventListener("click", () => {
    heading.focus({ preventScroll: true });
    heading.scrollIntoView();
  });
  byId("sections").append(button);
  return { button, heading };
});

function drawSectionLinks() {
  for (const { button, heading } of sectionLinks) button.hidden = Boolean(heading.closest("[hidden]"));
}
