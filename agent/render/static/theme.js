// Runs before the first paint, so that a chosen theme does not flash.
const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";

addEventListener("click", ({ target }) => {
  if (target.id !== "theme") return;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : prefersDark;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
});
