// The reader's theme and time zone. It runs before the first paint, so that a theme does not flash.
const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
root.dataset.zone = localStorage.getItem("zone") ?? "utc";

addEventListener("click", ({ target }) => {
  if (target.id === "theme") {
    const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : prefersDark;
    localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
  } else if (target.id === "zone") {
    localStorage.setItem("zone", root.dataset.zone === "local" ? "utc" : "local");
    location.reload();
  }
});

// The server writes every time in UTC. This rewrites those of a page, if the reader wants local time.
function showInChosenZone(page) {
  if (root.dataset.zone !== "local") return;
  const today = localText(new Date()).slice(0, 10);
  for (const time of page.querySelectorAll("time[datetime][data-style]")) {
    const moment = new Date(time.dateTime);
    const text = localText(moment).replace("T", " ");
    const isShort = time.dataset.style !== "full" && text.startsWith(today);
    const zone = time.dataset.style === "bare" ? "" : ` ${zoneName(moment)}`;
    time.textContent = (isShort ? text.slice(11) : text) + zone;
  }
  for (const field of page.querySelectorAll("input[type=datetime-local]")) {
    field.setAttribute("value", localText(new Date(`${field.getAttribute("value")}Z`)).slice(0, 16));
  }
  for (const label of page.querySelectorAll(".zone")) label.textContent = zoneName(new Date());
}

function localText(moment) {
  return new Date(moment - moment.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}

const zoneFormat = new Intl.DateTimeFormat(undefined, { timeZoneName: "short" });
function zoneName(moment) {
  return zoneFormat.formatToParts(moment).find((part) => part.type === "timeZoneName").value;
}

// An address holds times in UTC, so that it means the same to every reader.
addEventListener("formdata", ({ target, formData }) => {
  for (const field of target.querySelectorAll("input[type=datetime-local]")) {
    const moment = new Date(root.dataset.zone === "local" ? field.value : `${field.value}Z`);
    formData.set(field.name, `${moment.toISOString().slice(0, 16)}Z`);
  }
}, true);
