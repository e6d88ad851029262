// Keeps the page current by fetching it again, so the server's escaping is the only rendering.
const REFRESH_MS = 2000;

// The sign-in link carries the token, which should not stay in the address bar.
history.replaceState(null, "", location.pathname);

async function refresh() {
  const offline = document.getElementById("offline");
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
    if (reply.status === 401) return location.reload();
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const fresh = page.querySelector("main");
    offline.hidden = fresh !== null;
    // Swapping would drop a selection that the reader is about to copy.
    if (fresh && getSelection().isCollapsed) swap(document.querySelector("main"), fresh);
  } catch {
    offline.hidden = false;
  }
  setTimeout(refresh, REFRESH_MS);
}

function swap(old, fresh) {
  const focused = old.contains(document.activeElement) && document.activeElement.href;
  const scrolled = [...old.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  old.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((box, i) => (box.scrollLeft = scrolled[i] ?? 0));
  [...fresh.querySelectorAll("a")].find((a) => a.href === focused)?.focus({ preventScroll: true });
}

setTimeout(refresh, REFRESH_MS);
