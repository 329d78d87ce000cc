// Runs a built checkout to write the stored states that test/e2e/released resumes. See docs/development.md.
import { execFileSync } from 'node:child_process';
import { mkdirSync, readFileSync, realpathSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { parseArgs } from 'node:util';
import { unzipSync, zipSync } from 'fflate';
import { installRelease, MODIFIED_AT, Project } from './released-fixtures/project.mjs';
import { SCENARIOS } from './released-fixtures/scenarios.mjs';
import { listStoredNames } from './released-fixtures/stored-names.mjs';

const REPOSITORY = dirname(import.meta.dirname);
const USAGE = `Usage: node scripts/write-released-fixtures.mjs [--compare COMMIT] CHECKOUT [${Object.keys(SCENARIOS).join('|')}]...`;

const { values, positionals } = parseArgs({ options: { compare: { type: 'string' } }, allowPositionals: true });
const [checkoutArgument, ...requestedNames] = positionals;
if (!checkoutArgument || requestedNames.some((name) => !Object.hasOwn(SCENARIOS, name))) {
  console.error(USAGE);
  process.exit(2);
}
const checkout = realpathSync(checkoutArgument);
const commit =
  values.compare ?? execFileSync('git', ['-C', checkout, 'rev-parse', 'HEAD'], { encoding: 'utf8' }).slice(0, 7);

function writeFixture(path, files) {
  for (const [name, bytes] of Object.entries(files)) {
    const localPath = [checkout, REPOSITORY].find((directory) => Buffer.from(bytes).includes(directory));
    if (localPath) throw new Error(`${name} of ${path} contains the local path ${localPath}.`);
  }
  const zip = zipSync(files, { level: 9, mtime: MODIFIED_AT });
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, zip);
  console.log(`${path}: ${zip.length} bytes`);
}

function compareFixture(path, files) {
  const [expected, actual] = [unzipSync(readFileSync(path)), files].map(listStoredNames);
  const differences = [...expected.symmetricDifference(actual)].map(
    (name) => `${actual.has(name) ? '+' : '-'} ${name}`,
  );
  console.log([`${path}: ${expected.size} stored names, ${differences.length} differences`, ...differences].join('\n'));
  if (differences.length > 0) process.exitCode = 1;
}

using _release = installRelease(checkout);
for (const name of requestedNames.length > 0 ? requestedNames : Object.keys(SCENARIOS)) {
  await using project = new Project(name);
  await SCENARIOS[name](project);
  const path = join(REPOSITORY, 'test/e2e/released', commit, `${name}.zip`);
  (values.compare ? compareFixture : writeFixture)(path, project.collectFiles());
}
