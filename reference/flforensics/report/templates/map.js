"use strict";
// Draws the part of the map that is in view. Names only ever go into textContent and title.
(async () => {
  const ROWS = 30, COLUMNS = 30, BLOCKS_ACROSS = 200, BLOCKS_DOWN = 60;
  const byId = (id) => document.getElementById(id);
  const { rounds, clients, states, flagged, inFinding, cells: packed } = JSON.parse(byId("data").textContent);
  const bytes = Uint8Array.from(atob(packed), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const cells = new Uint8Array(await new Response(stream).arrayBuffer());
  const rowOf = (client) => cells.subarray(client * rounds.length, (client + 1) * rounds.length);
  const place = (at) => [Math.floor(at / rounds.length), at % rounds.length];
  const everyone = clients.map((_, client) => client);
  let top = 0;

  function add(parent, tag, text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
  }

  function draw() {
    const wanted = byId("find").value.toLowerCase();
    const matching = everyone.filter((client) => clients[client].toLowerCase().includes(wanted)
      && (!byId("only").checked || rowOf(client).some((cell) => cell & inFinding)));
    top = Math.max(0, Math.min(top, matching.length - ROWS));
    const from = rounds.findIndex((round) => round >= Number(byId("from").value));
    const left = Math.max(0, Math.min(from < 0 ? Infinity : from, rounds.length - COLUMNS));
    const inView = rounds.slice(left, left + COLUMNS), rows = matching.slice(top, top + ROWS);
    const table = byId("map");
    table.replaceChildren();
    const head = add(add(table, "thead"), "tr"), body = add(table, "tbody");
    for (const text of ["Round", ...inView]) add(head, "th", text);
    for (const client of rows) {
      const line = add(body, "tr");
      add(line, "th", clients[client]);
      inView.forEach((round, column) => {
        const cell = rowOf(client)[left + column], state = states[cell % flagged];
        const box = add(line, "td", state.symbol);
        box.style.background = state.colour;
        box.title = `${clients[client]}, round ${round}: ${state.label}`;
        if (box.classList.toggle("flagged", cell & flagged)) box.title += "; flagged as unusual";
        if (box.classList.toggle("marked", cell & inFinding)) box.title += "; a finding concerns it";
      });
    }
    byId("showing").textContent = rows.length
      ? `Close-up: clients ${top + 1} to ${top + rows.length} of ${matching.length}, rounds ${inView[0]} to ${inView.at(-1)}.`
      : "No client matches.";
  }

  function centre(at) {
    const [client, column] = place(at);
    byId("find").value = "";
    byId("only").checked = false;
    byId("from").value = rounds[Math.max(0, column - COLUMNS / 2)];
    top = client - ROWS / 2;
  }

  // Shrinking the picture would lose a lone bad cell, so each block keeps its worst.
  function drawOverview() {
    const canvas = byId("overview");
    const width = canvas.width = Math.min(rounds.length, BLOCKS_ACROSS);
    const height = canvas.height = Math.min(clients.length, BLOCKS_DOWN);
    const LAST_ROUTINE = 3; // up to "excluded", a flag matters more than the state
    const concern = (cell) => cell & inFinding ? 2 * states.length + 2
      : cell % flagged > LAST_ROUTINE ? 2 * (cell % flagged)
      : cell & flagged ? 2 * LAST_ROUTINE + 1 : 2 * cell;
    const worst = new Int32Array(width * height).fill(-1);
    cells.forEach((cell, at) => {
      const [client, column] = place(at);
      const block = Math.floor(client * height / clients.length) * width + Math.floor(column * width / rounds.length);
      if (worst[block] < 0 || concern(cell) > concern(cells[worst[block]])) worst[block] = at;
    });
    const pen = canvas.getContext("2d");
    worst.forEach((at, block) => {
      const cell = cells[at];
      pen.fillStyle = cell & inFinding ? "#8c0d06" : concern(cell) % 2 ? "#f5b97f" : states[cell % flagged].colour;
      pen.fillRect(block % width, Math.floor(block / width), 1, 1);
    });
    canvas.onclick = (event) => {
      const part = (offset, length, blocks) => Math.min(blocks - 1, Math.floor(offset / length * blocks));
      const block = part(event.offsetY, canvas.clientHeight, height) * width + part(event.offsetX, canvas.clientWidth, width);
      centre(worst[block]);
      draw();
    };
  }

  for (const id of ["find", "only"]) byId(id).oninput = () => { top = 0; draw(); };
  byId("from").oninput = draw;
  byId("up").onclick = () => { top -= ROWS; draw(); };
  byId("down").onclick = () => { top += ROWS; draw(); };
  if (clients.length > ROWS || rounds.length > COLUMNS) {
    byId("large").hidden = false;
    drawOverview();
    centre(Math.max(0, cells.findIndex((cell) => cell & inFinding)));
  }
  draw();
})();
