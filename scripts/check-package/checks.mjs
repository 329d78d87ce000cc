// Checks for a project whose only dependency is the package. The project's files are in project/.
import { deepEqual, doesNotMatch, equal, match, ok } from 'node:assert/strict';
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join, relative } from 'node:path';
import { parseLines, waitUntil } from '../server-client.mjs';

const TSC = join(import.meta.dirname, '../../node_modules/.bin/tsc');
const OPTIONAL_PEERS = ['@nats-io/transport-node', '@nats-io/jetstream', 'pg'];
const WARNING_PATTERN = /warn|deprecat|experimental/i;
const SHIPPED_FILE_PATTERN =
  /^(package\.json|README\.md|CHANGELOG\.md|LICENSE|docs\/[^/]+\.(md|png)|dist\/.+\.(c?js|d\.ts|css|html|svg))$/;

// Expected output of sums.ts and calls.ts: sums of the integers below 100,000 by parity, and the squares of 1 to 3.
const SUMS = [
  { key: 0, total: 2_499_950_000 },
  { key: 1, total: 2_500_000_000 },
];
const SQUARES = [1, 4, 9];

function runWithoutWarnings(runCommand, ...command) {
  const { stdout, stderr } = runCommand(...command);
  doesNotMatch(stderr, WARNING_PATTERN);
  return stdout;
}

const runMillrace = (runCommand, ...args) => parseLines(runWithoutWarnings(runCommand, 'millrace', ...args));

const createCompressionCheck = (codec) => (project) => {
  const flags = ['--workers=2', `--set=exchange.compression-codec=${codec}`, '--summary=summary.json'];
  deepEqual(runMillrace(project.runCommand, 'run', 'sums.ts', ...flags), SUMS);
  const { exchange } = JSON.parse(readFileSync(join(project.directory, 'summary.json'), 'utf8'));
  const sentBytes = exchange.rawBytes - exchange.bypassedBytes;
  ok(
    exchange.wireBytes > 0 && exchange.wireBytes < sentBytes,
    `With ${codec}, wireBytes is ${exchange.wireBytes}, expected more than 0 and less than ${sentBytes}.`,
  );
};

const createTypeResolutionCheck = (module, moduleResolution) => (project) => {
  const compilerOptions = { strict: true, skipLibCheck: false, noEmit: true, target: 'es2022', types: [] };
  // Each entry point is compiled separately, so that it cannot depend on types that another entry point imports.
  for (const files of [['types.ts', 'sums.ts', 'calls.ts'], ['connector-types.ts']]) {
    const config = { compilerOptions: { ...compilerOptions, module, moduleResolution }, files };
    writeFileSync(join(project.directory, 'tsconfig.check.json'), JSON.stringify(config));
    project.runCommand(TSC, '--project', 'tsconfig.check.json');
  }
};

async function checkServer({ runCommand, startCommand }) {
  const server = startCommand('millrace', 'server', '--port=0');
  const closed = once(server, 'close');
  let output = '';
  for (const stream of [server.stdout, server.stderr]) stream.on('data', (text) => (output += text));
  try {
    const url = await waitUntil('the server', () => output.match(/http:\/\/127\.0\.0\.1:\d+/)?.[0]);
    await waitUntil('the server to lead', async () => (await fetch(`${url}/readyz`)).ok);
    const page = await (await fetch(url)).text();
    const assets = [...page.matchAll(/(?:src|href)="([^"]+)"/g)].map(([, path]) => path);
    for (const [extension, type] of Object.entries({ '.js': /javascript/, '.css': /css/, '.svg': /svg/ })) {
      const paths = assets.filter((path) => path.endsWith(extension));
      ok(paths.length > 0, `The page has no ${extension} file:\n${page}`);
      for (const path of paths) {
        const response = await fetch(new URL(path, url));
        equal(response.status, 200, path);
        match(response.headers.get('content-type'), type);
        ok(await response.text(), `${path} is empty.`);
      }
    }
    runWithoutWarnings(runCommand, 'millrace', 'deploy', 'calls.ts', '--server', url);
    deepEqual(runMillrace(runCommand, 'start', 'calls', '--wait', '--server', url), SQUARES);
  } finally {
    server.kill();
    await closed;
  }
  doesNotMatch(output, WARNING_PATTERN);
}

export const CHECKS = {
  'the install prints no warning'({ install }) {
    // Recent npm versions list every install script that the project has not approved. These two scripts are required.
    const installScriptPattern = /^npm warn install-scripts( +(\d+ packages? ha|(millrace|esbuild)@|Run `npm ).*)?$/gm;
    const unknownConfigPattern = /^npm warn Unknown \w+ config .*$/gm;
    doesNotMatch(install.stderr.replace(installScriptPattern, '').replace(unknownConfigPattern, ''), WARNING_PATTERN);
  },
  'the package contains no tests or data'({ directory }) {
    const packageDirectory = join(directory, 'node_modules/millrace');
    const files = readdirSync(packageDirectory, { recursive: true, withFileTypes: true })
      .filter((entry) => entry.isFile())
      .map(({ parentPath, name }) => relative(packageDirectory, join(parentPath, name)))
      .filter((file) => !file.startsWith('node_modules/'));
    ok(files.includes('dist/cli.cjs'), 'The installed package has no dist/cli.cjs, so the build did not run.');
    deepEqual(
      files.filter((file) => !SHIPPED_FILE_PATTERN.test(file) || /\.test\.|(^|\/)(test|bench|examples)\//.test(file)),
      [],
    );
  },
  'no optional peer dependency is installed'({ directory }) {
    const installedPeers = OPTIONAL_PEERS.filter((name) => existsSync(join(directory, 'node_modules', name)));
    deepEqual(installedPeers, []);
  },
  'the command runs a job': ({ runCommand }) => deepEqual(runMillrace(runCommand, 'run', 'sums.ts'), SUMS),
  'subtasks run, with a journal in SQLite'({ runCommand, directory }) {
    deepEqual(runMillrace(runCommand, 'run', 'calls.ts'), SQUARES);
    match(readFileSync(join(directory, '.millrace/state.db'), 'latin1'), /^SQLite format 3/);
  },
  'two workers exchange LZ4': createCompressionCheck('LZ4'),
  'two workers exchange ZSTD': createCompressionCheck('ZSTD'),
  'Parquet is written and read'({ runCommand }) {
    runWithoutWarnings(runCommand, 'millrace', 'run', 'parquet.ts', '-p', 'write=true');
    deepEqual(runMillrace(runCommand, 'run', 'parquet.ts'), [{ n: 1 }, { n: 2 }]);
  },
  'the library and millrace/testing run'({ runCommand }) {
    deepEqual(JSON.parse(runWithoutWarnings(runCommand, 'node', 'library.mjs')), {
      sums: SUMS,
      squares: SQUARES,
      collected: SQUARES,
    });
  },
  'the types resolve with nodenext': createTypeResolutionCheck('nodenext', 'nodenext'),
  'the types resolve with bundler': createTypeResolutionCheck('esnext', 'bundler'),
  'the server runs a job and serves the console': checkServer,
};
