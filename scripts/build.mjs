// Builds dist/: the library as ES modules, and each process entry point as a single file for fast start-up.
import { execSync } from 'node:child_process';
import { chmodSync, mkdirSync, rmSync, writeFileSync } from 'node:fs';
import { basename } from 'node:path';
import { parse, tokTypes } from 'acorn';
import { build } from 'esbuild';

const commonOptions = { bundle: true, platform: 'node', target: 'node26', outdir: 'dist', logLevel: 'warning' };

const getConnectorPaths = (getPath) => Object.fromEntries(['nats', 'postgres'].map((name) => [name, getPath(name)]));

/** Resolves Kysely in every bundle to the vendored file built below, so users do not install the package. */
const vendoredKyselyPlugin = {
  name: 'vendored-kysely',
  setup: (pluginBuild) =>
    pluginBuild.onResolve({ filter: /^kysely$/ }, () => ({ path: './kysely.js', external: true })),
};

rmSync('dist', { recursive: true, force: true });

// rxjs stays external, so that a Flow is an instance of the caller's `Observable` class.
await build({
  ...commonOptions,
  entryPoints: {
    index: 'dsl/index.ts',
    ...getConnectorPaths((name) => `dsl/${name}.ts`),
    testing: 'src/testing/index.ts',
  },
  format: 'esm',
  splitting: true,
  packages: 'external',
  plugins: [vendoredKyselyPlugin],
});

// Modules that only the server and its clients need are separate files, loaded on demand.
const onDemandModules = [
  'cli/server-command',
  'cli/run-server',
  'cli/run-console',
  'cli/worker-command',
  'cli/client-commands',
  'client/remote-run',
];
await build({
  ...commonOptions,
  entryPoints: Object.fromEntries(onDemandModules.map((path) => [basename(path), `src/${path}.ts`])),
  format: 'esm',
  splitting: true,
  packages: 'external',
  plugins: [vendoredKyselyPlugin],
});

const commonJsOptions = {
  ...commonOptions,
  format: 'cjs',
  outExtension: { '.js': '.cjs' },
  alias: {
    rxjs: './node_modules/rxjs/dist/esm/index.js',
    'rxjs/operators': './node_modules/rxjs/dist/esm/operators/index.js',
  },
  plugins: [
    vendoredKyselyPlugin,
    {
      name: 'on-demand',
      setup: (pluginBuild) =>
        pluginBuild.onResolve(
          { filter: new RegExp(`/(${onDemandModules.map((path) => basename(path)).join('|')})\\.ts$`) },
          ({ path }) => ({
            path: `./${basename(path, '.ts')}.js`,
            external: true,
          }),
        ),
    },
  ],
  minifyWhitespace: true,
  minifySyntax: true,
  lineLimit: 120,
  // `createRequire` accepts a file path as well as a URL.
  define: { 'import.meta.url': '__filename' },
};
await build({
  ...commonJsOptions,
  entryPoints: {
    cli: 'src/cli/start-command.ts',
    worker: 'src/worker/worker-process.ts',
    executor: 'src/cli/start-executor.ts',
  },
  banner: { js: "#!/usr/bin/env node\n'use strict';" },
});
chmodSync('dist/cli.cjs', 0o755);

// These two bundles run as scripts with cached bytecode (src/base/code-cache.ts), and receive `import()` as a function.
const { outputFiles: scripts } = await build({
  ...commonJsOptions,
  entryPoints: { 'cli-main': 'src/cli/main.ts', 'executor-main': 'src/cli/executor-thread.ts' },
  banner: { js: "'use strict';" },
  write: false,
});
for (const { path, text } of scripts) {
  const imports = [];
  parse(text, { ecmaVersion: 'latest', onToken: (token) => token.type === tokTypes._import && imports.push(token) });
  const renamed = imports.reduceRight((code, { end }) => `${code.slice(0, end)}Module${code.slice(end)}`, text);
  writeFileSync(path, renamed);
}

// Kysely is a separate file: it is larger than the rest of the code, and only a run with a journal needs it.
await build({
  ...commonOptions,
  stdin: { contents: "export { Kysely, PostgresDialect, SqliteDialect, sql } from 'kysely';", resolveDir: '.' },
  outdir: undefined,
  outfile: 'dist/kysely.js',
  format: 'esm',
  minify: true,
});

// The console is bundled with its libraries, so that the page loads nothing from other origins.
await build({
  entryPoints: ['main.tsx', 'main.css', 'index.html', 'icon.svg'].map((name) => `src/console/${name}`),
  loader: { '.html': 'copy', '.svg': 'copy' },
  outdir: 'dist/console',
  bundle: true,
  format: 'esm',
  minify: true,
  logLevel: commonOptions.logLevel,
});

// Shims that a job's bundle imports instead of these packages. They re-export the executor's copies.
mkdirSync('dist/job');
for (const [name, path] of Object.entries({
  millrace: '../dist/index.js',
  ...getConnectorPaths((name) => `../dist/${name}.js`),
  rxjs: 'rxjs',
  'rxjs-operators': 'rxjs/operators',
})) {
  const exports = Object.keys(await import(path)).filter(
    (exportName) => /^[a-z]\w*$/i.test(exportName) && exportName !== 'default',
  );
  const lines = exports.map(
    (exportName) =>
      `const $${exportName} = /* @__PURE__ */ get('${exportName}');\nexport { $${exportName} as ${exportName} };`,
  );
  const header = `const get = (name) => globalThis[Symbol.for('millrace.modules')]['${name}'][name];`;
  writeFileSync(`dist/job/${name}.js`, [header, ...lines].join('\n'));
}

if (!process.argv.includes('--no-types')) execSync('npx tsc', { stdio: 'inherit' });
