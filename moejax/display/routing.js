// The text coloured by each token's heaviest expert, or shaded by the weight that it gives to one.
for (const [root, data] of freshViews("routing")) {
  const slider = root.querySelector("input");
  const menu = root.querySelector("select");
  const side = root.querySelector(".mj-side");
  const tokens = [...root.querySelectorAll(".mj-token")];
  const [ownColour, noColour, fullest] = data.opacities;

  const experts = () => data.experts[slider.value];
  const weights = () => data.weights[slider.value]; // in thousandths
  const rankOf = (expert) => data.legends[slider.value].indexOf(expert);
  const colourOf = (expert) => data.colours.at(rankOf(expert)); // the last is grey
  const weightOf = (token, expert) =>
    weights()[token].reduce((sum, weight, place) => sum + (experts()[token][place] === expert ? weight : 0), 0);

  function paintFirstExperts() {
    tokens.forEach((token, index) => {
      const expert = experts()[index][0];
      token.firstChild.style.backgroundColor = translucent(colourOf(expert), rankOf(expert) < 0 ? noColour : ownColour);
      token.lastChild.textContent = expert < 0 ? "none" : expert;
    });
  }

  function paintWeights(expert) {
    const own = tokens.map((_, index) => weightOf(index, expert));
    const largest = own.reduce((most, weight) => Math.max(most, weight), 1);
    const colour = data.colours[Math.max(0, rankOf(expert))];
    tokens.forEach((token, index) => {
      token.firstChild.style.backgroundColor = translucent(colour, (fullest * Math.max(0, own[index])) / largest);
      token.lastChild.textContent = own[index] ? `${Math.round(own[index] / 10)}%` : "\u00a0";
    });
  }

  function showLegend() {
    const legend = data.legends[slider.value];
    const counts = legend.map((expert) => experts().filter((own) => own[0] === expert).length);
    const rows = legend.map((expert, rank) => {
      const row = bar(`expert ${expert}`, counts[rank] / counts[0], colourOf(expert), counts[rank]);
      row.classList.add("mj-button");
      row.classList.toggle("mj-chosen", menu.value === String(expert));
      row.onclick = () => {
        menu.value = menu.value === String(expert) ? "" : expert;
        paint();
      };
      return row;
    });
    side.replaceChildren(element("b", "", "Tokens that weigh it most"), ...rows);
  }

  function showToken(index) {
    const own = weights()[index];
    const rows = experts()[index].flatMap((expert, place) =>
      expert < 0 ? [] : [bar(`expert ${expert}`, own[place] / own[0], colourOf(expert), (own[place] / 1000).toFixed(3))],
    );
    side.replaceChildren(element("b", "", `Weights of \u201c${tokens[index].firstChild.textContent}\u201d`), ...rows);
  }

  function paint() {
    if (menu.value === "") paintFirstExperts();
    else paintWeights(Number(menu.value));
    showLegend();
  }

  function enterLayer() {
    root.querySelector(".mj-layer").textContent = `Layer ${data.layers[slider.value]}`;
    const used = [...new Set(experts().flat())].filter((expert) => expert >= 0).sort((a, b) => a - b);
    const options = used.map((expert) => new Option(`weight of expert ${expert}`, expert));
    menu.replaceChildren(new Option("heaviest expert", ""), ...options);
    paint();
  }

  tokens.forEach((token, index) => (token.onmouseenter = () => showToken(index)));
  root.querySelector(".mj-text").onmouseleave = showLegend;
  slider.oninput = enterLayer;
  menu.onchange = paint;
  enterLayer();
}
