/**
 * Bundles a job and its local imports into one module. Installed packages are external and are loaded by Node.
 * `millrace` and `rxjs` resolve to the executor's copies, so neither has to be installed for a job.
 */
import { statSync, writeFileSync } from 'node:fs';
import { createRequire, isBuiltin } from 'node:module';
import { resolve, sep } from 'node:path';
import { pathToFileURL } from 'node:url';
import type * as esbuild from 'esbuild';
import { MillraceError } from '../base/errors/errors.ts';
import { runFileOperation } from '../base/errors/file-error.ts';
import { resolvePackagePath } from '../base/package-files.ts';
import type { TempDirectory } from '../files/temp-directory.ts';
import type { JobSource } from '../protocol/rpc.ts';
import { addSemanticsOptions, restoreModuleSemantics } from './module-semantics.ts';

export const PROVIDED_MODULES: Record<string, string> = {
  millrace: 'dist/job/millrace.js',
  'millrace/nats': 'dist/job/nats.js',
  'millrace/postgres': 'dist/job/postgres.js',
  rxjs: 'dist/job/rxjs.js',
  'rxjs/operators': 'dist/job/rxjs-operators.js',
};

export const RESOLVING = Symbol('resolving');

function resolvePackages(build: esbuild.PluginBuild): void {
  build.onResolve({ filter: /^[^./]/ }, async ({ path, kind, importer, resolveDir, pluginData }) => {
    if (pluginData === RESOLVING || kind === 'entry-point' || isBuiltin(path)) return undefined;
    if (Object.hasOwn(PROVIDED_MODULES, path)) return { path: resolvePackagePath(PROVIDED_MODULES[path]) };
    const baseDirectory = /^(millrace|rxjs)\//.test(path) ? resolvePackagePath('.') : resolveDir;
    const resolved = await build.resolve(path, { kind, importer, resolveDir: baseDirectory, pluginData: RESOLVING });
    const isInstalled = resolved.path.includes(`${sep}node_modules${sep}`) && /\.([cm]?js|node)$/.test(resolved.path);
    if (!isInstalled) return undefined;
    return { path: kind === 'require-call' ? resolved.path : pathToFileURL(resolved.path).href, external: true };
  });
}

const HINTS: [pattern: RegExp, hint: string][] = [
  [/^Could not resolve/, 'Check the path, or install the package in the job directory.'],
  [
    /^No matching export.*millrace\.js/,
    "Check the name. RxJS's own operators, such as toArray, are imported from 'rxjs'.",
  ],
];

function createCompileError(file: string, messages: esbuild.Message[]): MillraceError {
  const lines = messages.slice(0, 5).map(({ text, location, notes }) => {
    const message = text.replace(/"[^"]*dist\/job\/(\w+)[^"]*"/, '"$1"');
    const suggestion = notes.find((note) => note.text.startsWith('Did you mean'))?.text ?? '';
    return location
      ? `${location.file}:${location.line}:${location.column + 1}: ${message}. ${suggestion}\n  ${location.lineText.trim().slice(0, 200)}`
      : message;
  });
  const hint = HINTS.find(([pattern]) => messages.some(({ text }) => pattern.test(text)))?.[1];
  return new MillraceError('BAD_JOB', `${file} does not compile.\n${lines.join('\n')}`, {
    hint: hint ?? 'Fix the job, and run it again.',
  });
}

/** Returns esbuild's output files for the job `file`. Compile errors are thrown as `BAD_JOB`, with source locations. */
export async function compileJob(file: string, options: esbuild.BuildOptions): Promise<esbuild.OutputFile[]> {
  const entry = resolve(file);
  if (!statSync(entry, { throwIfNoEntry: false })?.isFile()) {
    throw new MillraceError('BAD_USAGE', `There is no job file at ${file}.`, {
      hint: 'Pass the path of a .ts or .js file that exports a job.',
    });
  }
  const { build } = createRequire(import.meta.url)('esbuild') as typeof esbuild;
  try {
    const { outputFiles } = await build({
      entryPoints: [entry],
      bundle: true,
      format: 'esm',
      platform: 'node',
      // Matches Node's own resolution of installed packages.
      mainFields: ['main'],
      conditions: ['module-sync', 'node-addons'],
      sourcesContent: false,
      logLevel: 'silent',
      ...addSemanticsOptions(options),
      write: false,
    });
    return outputFiles;
  } catch (error) {
    const { errors } = error as Partial<esbuild.BuildFailure>;
    throw errors ? createCompileError(file, errors) : error;
  }
}

export async function bundleJob(file: string, tempDirectory: TempDirectory): Promise<JobSource> {
  const outfile = tempDirectory.resolvePath('job.mjs');
  const workingDirectory = process.cwd();
  const [bundle] = await compileJob(file, {
    absWorkingDir: workingDirectory,
    outfile,
    target: `node${process.versions.node}`,
    sourcemap: 'inline',
    banner: {
      js: `const require = process.getBuiltinModule('node:module').createRequire(${JSON.stringify(resolve(file))});`,
    },
    plugins: [{ name: 'packages', setup: resolvePackages }],
  });
  const code = restoreModuleSemantics(bundle.text, {
    workingDirectory,
    providedModules: PROVIDED_MODULES,
    searchesWorkerDirectory: false,
    getRuntimePath: (path) => path,
  });
  runFileOperation(`write ${outfile}`, () => writeFileSync(outfile, code));
  return {
    url: pathToFileURL(outfile).href,
    file,
    mayJournal: /\$subtasks|\$fromHttp|execution\.mode/.test(bundle.text),
  };
}
