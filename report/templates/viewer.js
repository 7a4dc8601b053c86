for (const chooser of document.querySelectorAll("select")) {
  const problems = chooser.closest("section").querySelectorAll(".problem");
  const show = () => problems.forEach((problem, at) => (problem.hidden = at !== chooser.selectedIndex));
  chooser.addEventListener("change", show);
  show();
}
