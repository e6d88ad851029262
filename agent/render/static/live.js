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
    const focused = document.activeElement;
    for (const part of document.querySelectorAll("[data-live]")) {
      const fresh = page.getElementById(part.id);
      if (fresh) patch(part, fresh);
    }
    // An element loses the focus when its row moves.
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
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

function showStale(isStale) {
  document.body.classList.toggle("stale", isStale);
  document.getElementById("offline").hidden = !isStale;
  const time = `${new Date(updatedAt).toISOString().slice(0, 19).replace("T", " ")} UTC`;
  const shown = document.getElementById("updated-at");
  if (shown.textContent !== time) shown.textContent = time;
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

// A child is paired by its id, or else with the next unused child of its kind.
function patchChildren(old, fresh) {
  const keyOf = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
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

// The address always holds the filters and the order, so that it can be shared.
function applyFilters(event) {
  event.preventDefault();
  const query = new URLSearchParams([...new FormData(filters)].filter(([, value]) => value));
  history.replaceState(null, "", location.pathname + (query.size ? `?${query}` : ""));
  refresh();
}

// The sign-in link carries the token, which should not stay in the address bar.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

filters?.addEventListener("input", applyFilters);
filters?.addEventListener("submit", applyFilters);
addEventListener("click", (event) => {
  const { sort, copy } = event.target.dataset ?? {};
  if (sort && filters) {
    filters.elements.sort.value = sort;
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
  // A browser slows the timers of a hidden tab.
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
