/** A job's files behave as they do under Node, both in a local run and in a deployed bundle. */
import { realpathSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { describe, expect, test } from 'vitest';
import { packJob } from '../../../src/cluster/deployment.ts';
import { createJobSource, createProject } from '../../support/cli.ts';
import { createTempDirectory, parseNdjson } from '../../support/files.ts';
import { startServer } from '../../support/server.ts';

type Files = Record<string, string>;

const JOB = { 'job.ts': createJobSource('m.from([result])', '', "import { result } from './lib/main.ts';") };

async function runLocally(files: Files) {
  const { directory: projectDirectory, runJob } = createProject({ ...JOB, ...files });
  return { directory: realpathSync(projectDirectory), ...(await runJob(['--set', 'worker.threads=1'])) };
}

/** The server's working directory is not the job's. */
async function runDeployed(files: Files) {
  const directory = realpathSync(createTempDirectory({ ...JOB, ...files }));
  const server = await startServer();
  await server.deployJob(join(directory, 'job.ts'));
  return { directory, ...(await server.runCli(['start', 'test', '--wait'])) };
}

describe.each([
  { mode: 'local', runJob: runLocally },
  { mode: 'deployed', runJob: runDeployed },
])('$mode', ({ runJob }) => {
  async function getResult(files: Files) {
    const { code, stdout, stderr, directory } = await runJob(files);
    expect(code, stderr).toBe(0);
    expect(stderr).not.toMatch(/warning/i);
    return { result: parseNdjson(stdout)[0], directory };
  }

  test('a file that uses import.meta is compiled with its tsconfig', async () => {
    const { result } = await getResult({
      'tsconfig.json': '{ "compilerOptions": { "experimentalDecorators": true, "useDefineForClassFields": false } }',
      'lib/main.ts': `const decorated: unknown[] = [];
        const record = (_target: object, key: unknown) => void decorated.push(key);
        class Row { declared?: number; @record method() {} }
        export const result = { decorated, fields: Object.keys(new Row()), url: typeof import.meta.url };`,
    });
    expect(result).toEqual({ decorated: ['method'], fields: [], url: 'string' });
  });

  test('a sloppy CommonJS file loads a module by a partly computed path', async () => {
    const { result } = await getResult({
      'lib/locale/fr.cjs': "exports.greeting = 'bonjour';",
      'lib/load.cjs': `exports.requireLocale = (name) => require('./locale/' + name + '.cjs').greeting;
        exports.importLocale = async (name) => (await import('./locale/' + name + '.cjs')).greeting;`,
      'lib/main.ts': `import { importLocale, requireLocale } from './load.cjs';
        export const result = [requireLocale('fr'), await importLocale('fr')];`,
    });
    expect(result).toEqual(['bonjour', 'bonjour']);
  });

  test('standard decorators and using declarations work', async () => {
    const { result } = await getResult({
      'lib/main.ts': `export const result: unknown[] = [import.meta.main];
        const record = (_method: unknown, { kind }: DecoratorContext) => void result.push(kind);
        class Row { @record method() {} }
        {
          using first = { [Symbol.dispose]: () => result.push('sync') };
          await using second = { [Symbol.asyncDispose]: async () => void result.push('async') };
          result.push(Row.name);
        }
        using topLevel = null;`,
    });
    expect(result).toEqual([false, 'method', 'Row', 'async', 'sync']);
  });

  test('each file has its own location, and resolves computed names from it', async () => {
    const { result, directory } = await getResult({
      'lib/main.ts': `import * as rx from 'rxjs';
        import common from './deep/common.cjs';
        const text = \`\n// job.ts\nimport.meta.url import(name) __dirname\`;
        const { url, dirname, filename, resolve } = import.meta;
        const load = (name: string, options?: ImportCallOptions) => import(name, options);
        export const result = {
          text, url, dirname, filename, common,
          resolved: [resolve('./absent.txt'), import.meta.resolve('dual')],
          imported: [(await load('./plugin.mjs')).default, (await load('dual')).default],
          json: (await load('./deep/data.json', { with: { type: 'json' } })).default,
          isOwnRxjs: (await load('rxjs')).Observable === rx.Observable,
          missing: await load('absent').catch((error) => error.code),
        };`,
      'lib/plugin.mjs': "export default 'plugin';",
      'lib/deep/data.json': '[1]',
      'lib/deep/common.cjs': `const load = (name) => require(name);
        module.exports = { __dirname, __filename, resolved: require.resolve('./data.json'),
          required: [load('./data.json'), load('dual')], isMain: require.main === module };`,
      'lib/node_modules/dual/package.json': '{ "exports": { "import": "./a.mjs", "require": "./b.cjs" } }',
      'lib/node_modules/dual/a.mjs': "export default 'import';",
      'lib/node_modules/dual/b.cjs': "module.exports = 'require';",
    });
    const toUrl = (path: string) => pathToFileURL(join(directory, path)).href;
    expect(result).toEqual({
      text: '\n// job.ts\nimport.meta.url import(name) __dirname',
      url: toUrl('lib/main.ts'),
      dirname: join(directory, 'lib'),
      filename: join(directory, 'lib/main.ts'),
      resolved: [toUrl('lib/absent.txt'), toUrl('lib/node_modules/dual/a.mjs')],
      imported: ['plugin', 'import'],
      json: [1],
      isOwnRxjs: true,
      missing: 'ERR_MODULE_NOT_FOUND',
      common: {
        __dirname: join(directory, 'lib/deep'),
        __filename: join(directory, 'lib/deep/common.cjs'),
        resolved: join(directory, 'lib/deep/data.json'),
        required: [[1], 'require'],
        isMain: false,
      },
    });
  });

  test('CommonJS is strict only with its own directive, even under a strict tsconfig', async () => {
    const IS_STRICT = '(function () { return this === undefined; })()';
    const { result } = await getResult({
      'tsconfig.json': '{ "compilerOptions": { "strict": true } }',
      'lib/main.ts': `import sloppy from './sloppy.cjs';
        import installed from 'legacy';
        import './script.js';
        export const result = { ...sloppy, installed, script: globalThis.fromScript, module: ${IS_STRICT} };`,
      'lib/sloppy.cjs': `Object.freeze({}).ignored = 1;
        const alias = function (value) { arguments[0] = 2; arguments = null; return value; };
        module.exports = { sloppy: ${IS_STRICT}, aliased: alias(1), strict: require('./strict.cjs'),
          range: typeof require('millrace').range, separator: eval('require')('node:path').posix.sep };`,
      'lib/strict.cjs': `// A comment.\n'use strict';\nmodule.exports = ${IS_STRICT};`,
      'lib/script.js': 'fromScript = 7;',
      'node_modules/legacy/index.js': `module.exports = ${IS_STRICT};`,
    });
    expect(result).toEqual({
      sloppy: false,
      aliased: 2,
      strict: true,
      range: 'function',
      separator: '/',
      installed: false,
      script: 7,
      module: true,
    });
  });

  test('the module-sync condition applies to import and require', async () => {
    const { result } = await getResult({
      'lib/main.ts': `import imported from 'dual';
        import required from './common.cjs';
        export const result = [imported, required];`,
      'lib/common.cjs': "module.exports = require('dual');",
      'node_modules/dual/package.json': '{ "exports": { "module-sync": "./a.mjs", "default": "./b.cjs" } }',
      'node_modules/dual/a.mjs': `const value = 'module-sync'; export { value as default, value as 'module.exports' };`,
      'node_modules/dual/b.cjs': "module.exports = 'default';",
    });
    expect(result).toEqual(['module-sync', 'module-sync']);
  });

  test('stack frames have their source line and column', async () => {
    const { result } = await getResult({
      'lib/main.ts': `import createError from './sloppy.cjs';
const errors = [import.meta.url && import.meta.dirname && new Error('module'), createError()];
export const result = errors.map(({ stack }) => /[\\w.]+:\\d+:\\d+/.exec(stack)[0]);`,
      'lib/sloppy.cjs': "\n\nmodule.exports = () => __dirname && require.resolve && new Error('sloppy');",
    });
    expect(result).toEqual(['main.ts:2:59', 'sloppy.cjs:3:56']);
  });
});

test('a job of one file has its own location', async () => {
  const { directory: projectDirectory, runJob } = createProject({
    'job.ts': createJobSource('m.from([import.meta.filename])'),
  });
  expect(parseNdjson((await runJob()).stdout)).toEqual([join(realpathSync(projectDirectory), 'job.ts')]);
});

test('a deploy reports computed imports, and sloppy packages leave it reproducible', async () => {
  const files = {
    'job.ts': createJobSource('m.from([typeof load])', '', "import load from 'loader';"),
    'node_modules/loader/index.js': 'module.exports = (name) => require(name);',
  };
  const notices: string[] = [];
  const packCopy = () => packJob(join(createTempDirectory(files), 'job.ts'), (notice) => notices.push(notice));
  expect(await packCopy()).toEqual(await packCopy());
  const expected = expect.stringMatching(/loader.index\.js imports a module by a computed name/);
  expect(notices).toEqual([expected, expected]);
});
