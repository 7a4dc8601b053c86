const chooser = document.getElementById("problem");
const problems = document.querySelectorAll(".problem");
const show = () => problems.forEach((problem, at) => (problem.hidden = at !== chooser.selectedIndex));
chooser.addEventListener("change", show);
show();
