// node validate.js FILE: prints what AsyncAPI's own parser finds wrong with a document.
import { readFile } from "node:fs/promises";
import { Parser } from "@asyncapi/parser";

const found = await new Parser().validate(await readFile(process.argv[2], "utf8"));
const errors = found.filter((it) => it.severity === 0);
errors.forEach((it) => console.error(it.path.join("/"), it.message));
process.exit(errors.length ? 1 : 0);
