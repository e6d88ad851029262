// Keeps the parts marked data-live current by fetching the page again, so the server's escaping is
// the only rendering. Only what differs is changed, which preserves focus, selection and scrolling.
const MIN_PAUSE_MS = 2000;
const MAX_PAUSE_MS = 15000;
// A large fleet is fetched less often.
const PAUSE_PER_FETCH = 8;
// An update that is this much overdue makes the page stale, as after a laptop's sleep.
const OVERDUE_MS = 6000;
const filters = document.getElementById("filters");
let timer;
let latest = 0;
let updatedAt = Date.now();
let pause = MIN_PAUSE_MS;

async function refresh() {
  clearTimeout(timer);
  const [began, number] = [performance.now(), ++latest];
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
    if (reply.status === 401) return location.reload();
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (number !== latest) return;
    if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
    showInChosenZone(page);
    const restoreFocus = rememberFocus();
    for (const part of document.querySelectorAll("[data-live]")) {
      const fresh = page.getElementById(part.id);
      if (fresh) patch(part, fresh);
    }
    document.title = page.title;
    restoreFocus();
    dispatchEvent(new Event("updated"));
    updatedAt = Date.now();
    showStale(false);
  } catch {
    if (number !== latest) return;
    showStale(true);
  }
  pause = Math.min(Math.max(MIN_PAUSE_MS, PAUSE_PER_FETCH * (performance.now() - began)), MAX_PAUSE_MS);
  timer = setTimeout(refresh, pause);
}

// An element loses the focus when its row moves, and a link is replaced when its row is laid out anew.
function rememberFocus() {
  const focused = document.activeElement;
  const [place, target] = [focused.closest("[id]")?.id, focused.getAttribute("href")];
  return () => {
    const links = document.getElementById(place)?.querySelectorAll("a[href]") ?? [];
    const wanted = focused.isConnected ? focused : [...links].find((link) => link.getAttribute("href") === target);
    if (wanted !== document.activeElement) wanted?.focus({ preventScroll: true });
  };
}

function showStale(isStale) {
  document.body.classList.toggle("stale", isStale);
  document.getElementById("offline").hidden = !isStale;
  const shown = document.getElementById("updated-at");
  const time = new Date(updatedAt).toISOString();
  if (!isStale || shown.dateTime === time) return;
  shown.dateTime = time;
  shown.textContent = `${time.slice(0, 19).replace("T", " ")} UTC`;
  showInChosenZone(shown.parentElement);
}

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (old.matches(".chart")) {
    old.dataset.figure = fresh.dataset.figure;
  } else if (!old.matches("[data-keep]")) {
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    patchChildren(old, fresh);
  }
}

// A child is paired by its id or its target, or else with the next unused child of its kind.
function patchChildren(old, fresh) {
  const keyOf = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? node.getAttribute?.("href") ?? ""}`;
  const unused = new Map();
  for (const node of old.childNodes) {
    if (!unused.has(keyOf(node))) unused.set(keyOf(node), []);
    unused.get(keyOf(node)).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const partner = unused.get(keyOf(node))?.shift();
    if (partner) patch(partner, node);
    return partner ?? node;
  });
  for (const node of [...unused.values()].flat()) {
    node.querySelectorAll?.(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
    node.remove();
  }
  // Moving a node would drop the selection in it, so the others move around it.
  const selected = getSelection().isCollapsed ? null : getSelection().anchorNode;
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next || node.contains(selected)) next = node.nextSibling;
    else old.insertBefore(node, next);
  }
}

// The address always holds the filters, the order and the period, so that it can be shared.
function addressWith(parameters) {
  const address = new URL(location);
  for (const [name, value] of parameters) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  return address;
}

function applyFilters(event) {
  event.preventDefault();
  // A shorter list would shorten the page, and move the field that is being typed in.
  filters.closest("section").classList.add("filtered");
  history.replaceState(null, "", addressWith([...new FormData(filters), ["page", ""]]));
  refresh();
}

function applyZoom({ detail: times }) {
  const [from, to] = times.map((seconds) => `${new Date(seconds * 1000).toISOString().slice(0, 19)}Z`);
  history.pushState(null, "", addressWith(Object.entries({ period: "", from, to })));
  refresh();
}

showInChosenZone(document);
// The sign-in link carries the token, which should not stay in the address bar.
history.replaceState(null, "", addressWith([["token", ""]]));
// An address with filters was shared for the rows that they select.
if (!location.hash) document.querySelector("#overview ~ .filtered, #model ~ .filtered")?.scrollIntoView();

addEventListener("zoomed", applyZoom);
filters?.addEventListener("input", applyFilters);
filters?.addEventListener("submit", applyFilters);
addEventListener("click", (event) => {
  const { sort, copy } = event.target.dataset ?? {};
  if (sort && filters) {
    filters.elements.sort.value = sort === "health" ? "" : sort;
    applyFilters(event);
  } else if (copy) {
    // The clipboard API exists only over HTTPS and on loopback, and this works everywhere.
    getSelection().selectAllChildren(document.getElementById(copy));
    event.target.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || !filters || event.target.matches("input, select")) return;
  event.preventDefault();
  filters.elements.q.focus();
});
if (document.querySelector("[data-live]")) {
  timer = setTimeout(refresh, MIN_PAUSE_MS);
  setInterval(() => Date.now() - updatedAt > pause + OVERDUE_MS && showStale(true), 500);
  addEventListener("popstate", refresh);
  // A browser slows the timers of a hidden tab.
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
