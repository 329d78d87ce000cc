/**
 * Bundles a job and its imported packages into one module that runs on any worker. `millrace` and `rxjs` resolve to the
 * worker's copies. A package with a native addon is platform-specific, so the worker loads its own installation.
 */
import { existsSync, globSync, readFileSync, realpathSync } from 'node:fs';
import { isBuiltin } from 'node:module';
import { dirname, join, resolve } from 'node:path';
import type * as esbuild from 'esbuild';
import { DEPLOYED_PATH_PREFIX, shortenPath } from '../base/errors/source-location.ts';
import { resolvePackagePath } from '../base/package-files.ts';
import { compileJob, PROVIDED_MODULES, RESOLVING } from './bundle.ts';
import { type PathUsage, restoreModuleSemantics } from './module-semantics.ts';

const STUB_NAMESPACE = 'millrace';
const PACKAGE_DIRECTORY = /^.*[\\/]node_modules[\\/](@[^\\/]+[\\/])?[^\\/]+/;
const PLATFORM_PACKAGE = /(linux|darwin|win32)-(x64|arm64)/;
const BANNER = `const require = process.getBuiltinModule('node:module').createRequire(process.cwd() + '/');
const __requireOnWorker = require;`;

/** Detects a native addon in the package at `directory`, or in its platform-specific optional dependencies. */
function hasAddon(directory: string): boolean {
  const manifest = join(directory, 'package.json');
  const { optionalDependencies = {} } = existsSync(manifest) ? JSON.parse(readFileSync(manifest, 'utf8')) : {};
  return (
    Object.keys(optionalDependencies).some((name) => PLATFORM_PACKAGE.test(name)) ||
    globSync(['**/*.node', 'binding.gyp'], { cwd: directory, exclude: ['**/node_modules'] }).length > 0
  );
}

function registerStubs(build: esbuild.PluginBuild, notices: Set<string>): void {
  const addons = new Map<string, boolean>();
  const createStub = (path: string, contents: string) => ({ path, namespace: STUB_NAMESPACE, pluginData: contents });
  build.onLoad({ filter: /^/, namespace: STUB_NAMESPACE }, ({ pluginData }) => ({ contents: pluginData }));
  build.onResolve({ filter: /^[^./]/ }, async ({ path, kind, importer, resolveDir, pluginData }) => {
    if (pluginData === RESOLVING || kind === 'entry-point' || isBuiltin(path)) return undefined;
    if (Object.hasOwn(PROVIDED_MODULES, path))
      return createStub(PROVIDED_MODULES[path], readFileSync(resolvePackagePath(PROVIDED_MODULES[path]), 'utf8'));
    const name = JSON.stringify(path);
    if (/^(millrace|rxjs)\//.test(path))
      return createStub(path, `module.exports = globalThis[Symbol.for('millrace.require')](${name});`);
    const resolved = await build.resolve(path, { kind, importer, resolveDir, pluginData: RESOLVING });
    const [directory] = PACKAGE_DIRECTORY.exec(resolved.path) ?? [];
    if (!directory || !addons.getOrInsertComputed(directory, hasAddon)) return undefined;
    notices.add(
      `${path} has a native addon, so it is not in the bundle. Install it in each worker's working directory.`,
    );
    return createStub(path, `module.exports = __requireOnWorker(${name});`);
  });
}

/** Returns the absolute `path` only if the file depends on it, or else `null`. Adds such dependencies to `notices`. */
function getRuntimePath(path: string, usage: PathUsage, notices: Set<string>): string | null {
  const name = shortenPath(path);
  if (usage.usesLocation)
    notices.add(
      `${name} uses its own location (import.meta, __dirname, __filename or require.resolve). Files that it reads relative to that path are not in the bundle.`,
    );
  if (usage.hasComputedImport)
    notices.add(`${name} imports a module by a computed name. That module is not in the bundle.`);
  return usage.usesLocation || (usage.hasComputedImport && !PACKAGE_DIRECTORY.test(path)) ? path : null;
}

export async function buildPortableBundle(file: string): Promise<{ code: string; notices: string[] }> {
  const notices = new Set<string>();
  // Output paths are relative to `directory`, so the bundle is identical from any working directory.
  const directory = existsSync(file) ? dirname(realpathSync(file)) : resolve();
  const [map, bundle] = await compileJob(file, {
    absWorkingDir: directory,
    outfile: join(directory, 'job.bundle.mjs'),
    target: 'node26',
    sourcemap: 'external',
    banner: { js: BANNER },
    plugins: [{ name: 'packages', setup: (build) => registerStubs(build, notices) }],
  });
  const code = restoreModuleSemantics(bundle.text, {
    workingDirectory: directory,
    providedModules: PROVIDED_MODULES,
    searchesWorkerDirectory: true,
    getRuntimePath: (path, usage) => getRuntimePath(path, usage, notices),
  });
  const sourceMap = JSON.parse(map.text) as { sources: string[] };
  sourceMap.sources = sourceMap.sources.map((source) =>
    source.startsWith(`${STUB_NAMESPACE}:`) ? source : DEPLOYED_PATH_PREFIX + source,
  );
  const encodedMap = Buffer.from(JSON.stringify(sourceMap)).toString('base64');
  return {
    code: `${code}//# sourceMappingURL=data:application/json;base64,${encodedMap}\n`,
    notices: [...notices].sort(),
  };
}
