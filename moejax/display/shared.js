// What the explorers share. Text only ever goes into `textContent`.

// Each view of this kind that no script has yet taken up, with its data. One output may be on a page twice.
function freshViews(kind) {
  return [...document.querySelectorAll(`.mj-${kind}:not(.mj-live)`)].map((root) => {
    root.classList.add("mj-live");
    root.querySelectorAll("[hidden]").forEach((control) => (control.hidden = false));
    return [root, JSON.parse(root.dataset.json)];
  });
}

function element(name, className = "", text = "") {
  return Object.assign(document.createElement(name), { className, textContent: text });
}

function translucent(colour, opacity) {
  return colour + Math.round(255 * opacity).toString(16).padStart(2, "0");
}

// A row of the side panel. `share` is the bar's length, from 0 to 1.
function bar(name, share, colour, figure) {
  const row = element("div", "mj-bar");
  const track = element("span");
  const fill = element("i");
  fill.style.width = `${100 * Math.max(0, Math.min(1, share))}%`;
  fill.style.backgroundColor = colour;
  track.append(fill);
  row.append(element("span", "", name), track, element("span", "", figure));
  return row;
}
