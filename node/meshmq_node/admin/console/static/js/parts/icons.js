import { html } from "../ui.js";

const ring = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

const PATHS = {
  mesh: `${ring(12, 5.5, 2.5)}${ring(5, 18, 2.5)}${ring(19, 18, 2.5)}M10.7 7.8 6.3 15.7M13.3 7.8l4.4 7.9M7.5 18h9`,
  send: "M21 3 3 10.5l7 3.5 3.5 7zM10 14 21 3",
  queue: "M4 4h16v4H4zM4 10h16v4H4zM4 16h16v4H4z",
  exchange: "M3 12h18M8 12c5 0 4-7 9-7h4M8 12c5 0 4 7 9 7h4",
  replay: "M4 12a8 8 0 1 0 2.5-5.8L4 8.5M4 4v4.5h4.5M12 8v4l3 2",
  trace: `${ring(5.5, 18.5, 2.5)}${ring(18.5, 5.5, 2.5)}M8 18.5h7a3.25 3.25 0 0 0 0-6.5H9a3.25 3.25 0 0 1 0-6.5h7`,
  topics: "M4 4h7v4H4zM13 10h7v4h-7zM13 17h7v4h-7zM7 8v11h6M7 12h6",
  rules: "M4 5h16l-6 7.5V19l-4 2v-8.5z",
  clients: "M9 3v5M15 3v5M6 8h12v4a6 6 0 0 1-12 0zM12 18v3",
  users: `${ring(12, 8, 4)}M4.5 21a7.5 6 0 0 1 15 0`,
  tenants: "M5 21V4h10v17M15 10h4v11M3 21h18M8.5 8h3M8.5 12h3M8.5 16h3",
  plus: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6 6 18",
  search: `${ring(11, 11, 6.5)}M16 16l4.5 4.5`,
  menu: "M4 7h16M4 12h16M4 17h16",
  theme: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5z",
  leave: "M10 4H5v16h5M15 8l4 4-4 4M19 12H9",
  alert: "M12 4 2.5 20h19zM12 10v4.5M12 17.2v.1",
  check: "M5 12.5l4.5 4.5L19 7.5",
  chevron: "M9 6l6 6-6 6",
};

export function Icon({ name }) {
  return html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
    <path d=${PATHS[name]} />
  </svg>`;
}
