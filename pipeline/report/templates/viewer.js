// Opens pictures in place. Without scripts, each link still leads to its picture.
const dialog = document.querySelector("dialog");
let links = [];
let position = 0;

function show(index) {
  position = (index + links.length) % links.length;
  dialog.querySelector("img").src = links[position].href;
  dialog.querySelector(".key").textContent = links[position].title;
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("[data-view]");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    links = [...link.closest("[data-group]").querySelectorAll("[data-view]")];
    show(links.indexOf(link));
    dialog.showModal();
  } else if (event.target.dataset.step) {
    show(position + Number(event.target.dataset.step));
  } else if (event.target === dialog) {
    dialog.close();
  }
});

dialog.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) show(position + step);
});
