// Checks that each directory imports only from lower layers, as listed in the table in docs/architecture.md.
import { globSync, readFileSync } from 'node:fs';
import { posix } from 'node:path';

const [, table] = readFileSync('docs/architecture.md', 'utf8').match(/^## Directories$(.*?)^## /ms);
const layers = [...table.matchAll(/^\| (`[^|]*)\|/gm)].map(([, cell]) => cell.match(/[\w/]+\//g));

const findDirectory = (path) => layers.flat().find((directory) => path.startsWith(directory));
const getLayerIndex = (directory) => layers.findIndex((layer) => layer.includes(directory));

const violations = globSync(['src/**/*.{ts,tsx}', 'dsl/**/*.ts']).flatMap((file) => {
  const importer = findDirectory(file);
  if (!importer) return [`${file} is in no directory of the table in docs/architecture.md.`];
  return [...readFileSync(file, 'utf8').matchAll(/(?:from |import[ (])'(\.[^']+)'/g)].flatMap(([, specifier]) => {
    const imported = findDirectory(posix.join(posix.dirname(file), specifier));
    const isAllowed = imported === importer || getLayerIndex(imported) > getLayerIndex(importer);
    return isAllowed ? [] : [`${file} may not import ${specifier}: ${imported} is not below ${importer}.`];
  });
});

console.log(violations.join('\n') || 'Every directory imports only from lower layers.');
process.exitCode = violations.length > 0 ? 1 : 0;
