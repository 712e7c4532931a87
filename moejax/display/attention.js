// A small picture of each head's pattern, and the text shaded by where one token looks.
for (const [root, data] of freshViews("attention")) {
  const slider = root.querySelector("input");
  const tokens = [...root.querySelectorAll(".mj-token")];
  const textOf = (index) => tokens[index].firstChild.textContent;
  const rowStart = (query) => (query * (query + 1)) / 2; // in a lower triangle
  let patterns = []; // the mean of the heads, and then each one
  let chosen = 0;
  let query = tokens.length - 1;

  function decoded(layer) {
    const heads = layer.map((head) => Float32Array.from(atob(head), (level) => (level.charCodeAt(0) / 255) ** 2));
    const mean = heads[0].map((_, place) => heads.reduce((sum, head) => sum + head[place], 0) / heads.length);
    return [mean, ...heads];
  }

  function picture(pattern) {
    const canvas = Object.assign(element("canvas"), { width: tokens.length, height: tokens.length });
    const pen = canvas.getContext("2d");
    pen.fillStyle = data.colour;
    for (let row = 0; row < tokens.length; row++) {
      for (let key = 0; key <= row; key++) {
        pen.globalAlpha = Math.sqrt(pattern[rowStart(row) + key]);
        pen.fillRect(key, row, 1, 1);
      }
    }
    return canvas;
  }

  function paint() {
    const weights = [...patterns[chosen].subarray(rowStart(query), rowStart(query + 1))];
    tokens.forEach((token, key) => {
      token.firstChild.style.backgroundColor = translucent(data.colour, data.fullest * Math.sqrt(weights[key] ?? 0));
      token.classList.toggle("mj-chosen", key === query);
      token.classList.toggle("mj-later", key > query);
    });
    const heaviest = [...weights.keys()].sort((a, b) => weights[b] - weights[a]).slice(0, 6);
    const rows = heaviest.map((key) => bar(textOf(key), weights[key], data.colour, weights[key].toFixed(2)));
    root.querySelector(".mj-side").replaceChildren(element("b", "", `\u201c${textOf(query)}\u201d looks at`), ...rows);
    root.querySelector(".mj-head").textContent = chosen ? `head ${chosen - 1}` : "mean of all heads";
    root.querySelectorAll(".mj-heads > *").forEach((head, index) => head.classList.toggle("mj-chosen", index === chosen));
  }

  function enterLayer() {
    root.querySelector(".mj-layer").textContent = `Layer ${data.layers[slider.value]}`;
    patterns = decoded(data.patterns[slider.value]);
    const buttons = patterns.map((pattern, index) => {
      const button = element("div", "mj-button", index ? index - 1 : "mean");
      button.prepend(picture(pattern));
      button.onclick = () => {
        chosen = index;
        paint();
      };
      return button;
    });
    root.querySelector(".mj-heads").replaceChildren(...buttons);
    paint();
  }

  tokens.forEach((token, index) => {
    token.onmouseenter = () => {
      query = index;
      paint();
    };
  });
  slider.oninput = enterLayer;
  enterLayer();
}
