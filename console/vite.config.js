export default {
  base: "./",
  build: {
    outDir: "../src/counterfoil/server/static",
    emptyOutDir: true,
    assetsInlineLimit: 0,
    modulePreload: false,
    license: { fileName: "licenses.txt" },
    // The files are committed, so their names stay the same. They are served with an ETag.
    rolldownOptions: {
      checks: { moduleLevelDirective: false },
      output: { entryFileNames: "console.js", assetFileNames: "console[extname]" },
    },
  },
  server: { proxy: { "/v1": { target: process.env.COUNTERFOIL_URL ?? "http://127.0.0.1:8123", ws: true } } },
};
