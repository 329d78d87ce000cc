/**
 * Restores what a file loses in an ES module bundle: its own `import.meta`, `__dirname`, `__filename`, `require` and
 * `import()`, and the sloppy mode of CommonJS. It edits esbuild's output, so each file is compiled once, with its
 * tsconfig. No edit moves mapped code to another line or column, so the source map stays valid.
 */
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { basename, resolve } from 'node:path';
import type * as acorn from 'acorn';
import type * as esbuild from 'esbuild';
import { BUNDLE_RUNTIME } from './bundle-runtime.ts';

/** The properties of the result of `__millraceCreateScope`. */
const SCOPE_MEMBERS = ['meta', 'dirname', 'filename', 'require', 'import'] as const;
type ScopeMember = (typeof SCOPE_MEMBERS)[number];

/** The part of a bundle that begins at `start` and came from the file at `path`. */
interface Section {
  start: number;
  path: string;
}

interface Edit {
  start: number;
  end: number;
  text: string;
}

interface Reference {
  start: number;
  end: number;
  member: ScopeMember;
  /** `location` needs the file's path. `computed` loads a module whose name is known only at run time. */
  usage?: 'location' | 'computed';
}

/** How one file depends on its own path. */
export interface PathUsage {
  usesLocation: boolean;
  hasComputedImport: boolean;
}

export interface SemanticsOptions {
  /** esbuild's `absWorkingDir`. */
  workingDirectory: string;
  /** Maps each specifier that the executor provides to its stub file, named after its key in `millrace.modules`. */
  providedModules: Record<string, string>;
  /** Whether a package is looked up from the worker's working directory before the file's. */
  searchesWorkerDirectory: boolean;
  /** Returns the file's path at run time, or `null` to use the worker's working directory. */
  getRuntimePath(path: string, usage: PathUsage): string | null;
}

const PRELUDE_PLACEHOLDER = '/* module scopes */';
const MARKER = /\b__millrace_(meta|dirname|filename)__\b/g;
const NEEDS_SYNTAX_TREE = /\b__(require|commonJS|toCommonJS)\b|\bimport\(/;
/** esbuild starts each file's code with its path in a comment. */
const SECTION_COMMENT = /^\/\/ (.+)$/gm;
/** esbuild's loader for a specifier such as `'./locale/' + name`. It is assigned only after its module starts to run. */
const GLOB_LOADER = /^glob(Require|Import)/;
const PROVIDED_MODULE_PATH = /\bdist\/job\/[\w-]+\.js$/;

/** At most as long as `import`, the shortest text that it replaces. `µ` avoids collisions with minified names. */
const getBindingName = (member: ScopeMember, scopeIndex: number) => `µ${member[0]}${scopeIndex.toString(36)}`;

const loadAcorn = () => createRequire(import.meta.url)('acorn') as typeof acorn;

/** esbuild treats a script without imports or exports as an ES module. A reference to `module` makes it CommonJS. */
function markScriptsAsCommonJs(build: esbuild.PluginBuild): void {
  build.onLoad({ filter: /\.js$/, namespace: 'file' }, ({ path }) => {
    const source = readFileSync(path, 'utf8');
    const isModule = /^\s*(import|export)\b(?!\s*\()|\b(exports|await)\b/m.test(source);
    return isModule ? undefined : { contents: `${source}\n;typeof module;` };
  });
}

/** Returns `options` with the banner, defines and plugin that `restoreModuleSemantics` requires. */
export const addSemanticsOptions = (options: esbuild.BuildOptions): esbuild.BuildOptions => ({
  ...options,
  banner: { js: PRELUDE_PLACEHOLDER + (options.banner?.js ?? '') },
  define: {
    'import.meta': '__millrace_meta__',
    __dirname: '__millrace_dirname__',
    __filename: '__millrace_filename__',
  },
  plugins: [...(options.plugins ?? []), { name: 'scripts', setup: markScriptsAsCommonJs }],
});

function parseBundle(code: string): acorn.Program {
  const { parse } = loadAcorn();
  const options = { ecmaVersion: 'latest', locations: true } as const;
  try {
    return parse(code, { ...options, sourceType: 'module' });
  } catch {
    // A CommonJS file has syntax that only sloppy mode allows, such as a repeated parameter name.
    // The replacement keeps every offset, and disables the directives that a strict tsconfig added.
    const sloppyCode = code.replaceAll('"use strict";', '"use sloppy";');
    return parse(sloppyCode, { ...options, allowImportExportEverywhere: true, allowAwaitOutsideFunction: true });
  }
}

/** Calls `visit` for `node` and its descendants, except for property names. */
function walkTree(node: acorn.AnyNode, visit: (node: acorn.AnyNode, parent?: acorn.AnyNode) => void): void {
  const stack: [node: acorn.AnyNode, parent?: acorn.AnyNode][] = [[node]];
  for (let entry = stack.pop(); entry; entry = stack.pop()) {
    const [current] = entry;
    visit(...entry);
    const hasPropertyName = 'computed' in current && !current.computed;
    for (const [field, value] of Object.entries(current)) {
      if (hasPropertyName && (field === 'key' || field === 'property')) continue;
      for (const child of Array.isArray(value) ? value : [value]) if (child?.type) stack.push([child, current]);
    }
  }
}

function findLoaderReferences(statement: acorn.AnyNode, hasRequireHelper: boolean): Reference[] {
  const references: Reference[] = [];
  const getUsage = (specifier?: acorn.AnyNode) => (specifier?.type === 'Literal' ? undefined : 'computed');
  walkTree(statement, (node, parent) => {
    const { start, end } = node;
    if (node.type === 'ImportExpression')
      references.push({ start, end: start + 'import'.length, member: 'import', usage: getUsage(node.source) });
    if (!hasRequireHelper || node.type !== 'Identifier' || node.name !== '__require') return;
    const reference: Reference = { start, end, member: 'require' };
    if (parent?.type === 'CallExpression' && parent.callee === node) reference.usage = getUsage(parent.arguments[0]);
    if (parent?.type === 'MemberExpression' && (parent.property as acorn.Identifier).name === 'resolve')
      reference.usage = 'location';
    references.push(reference);
  });
  return references;
}

const getDeclarators = (statements: acorn.AnyNode[]): Map<string, acorn.VariableDeclarator> =>
  new Map(
    statements
      .flatMap((statement) => (statement.type === 'VariableDeclaration' ? statement.declarations : []))
      .flatMap((declarator) => (declarator.id.type === 'Identifier' ? [[declarator.id.name, declarator]] : [])),
  );

/** Reads the source, because esbuild adds "use strict" to JavaScript files too under a strict tsconfig. */
function isSloppyFile(path: string): boolean {
  if (!/\.c?js$/.test(path) || PROVIDED_MODULE_PATH.test(path)) return false;
  const source = readFileSync(path, 'utf8');
  const { tokenizer, tokTypes } = loadAcorn();
  for (const { type, start, end } of tokenizer(source, { ecmaVersion: 'latest' })) {
    if (type !== tokTypes.string && type !== tokTypes.semi) break;
    if (source.slice(start + 1, end - 1) === 'use strict') return false;
  }
  return true;
}

function applyEdits(code: string, edits: Edit[]): string {
  let [result, offset] = ['', 0];
  for (const { start, end, text } of edits.toSorted((a, b) => a.start - b.start)) {
    result += code.slice(offset, start) + text;
    offset = end;
  }
  return result + code.slice(offset);
}

class BundleEditor {
  private readonly sections: Section[];
  private readonly statements: acorn.AnyNode[] = [];
  /** esbuild's own top-level variables, which precede the first section. */
  private readonly helpers: Map<string, acorn.VariableDeclarator>;
  private readonly scopes = new Map<string, PathUsage & { index: number }>();

  constructor(
    private code: string,
    private readonly options: SemanticsOptions,
  ) {
    const comments = code
      .matchAll(SECTION_COMMENT)
      .map((match) => ({ start: match.index, path: match[1] }))
      .toArray();
    const userPaths = new Set(comments.map(({ path }) => path).filter((path) => !PROVIDED_MODULE_PATH.test(path)));
    // Skip loading the parser for a single-file job that only reads its own location.
    if (userPaths.size > 1 || NEEDS_SYNTAX_TREE.test(code)) this.statements = parseBundle(code).body;
    // A match inside a statement is a line of a template literal.
    this.sections = comments.filter(
      ({ start }) => !this.statements.some((statement) => statement.start < start && start < statement.end),
    );
    this.helpers = getDeclarators(this.statements.filter(({ start }) => start < this.sections[0].start));
  }

  rewriteBundle(): string {
    // These edits keep every offset, so the syntax tree still describes the code after them.
    const bindingEdits = this.findReferences().map((reference) => this.bindReference(reference));
    this.code = applyEdits(this.code, bindingEdits);
    const code = applyEdits(this.code, [...this.createSloppyEdits(), ...this.createInteropEdits()]);
    return code.replace(PRELUDE_PLACEHOLDER, () => this.createPrelude()) + BUNDLE_RUNTIME;
  }

  private findPath(offset: number): string {
    return (this.sections.findLast(({ start }) => start < offset) as Section).path;
  }

  private findReferences(): Reference[] {
    const markers = this.code.matchAll(MARKER).map(
      ({ 0: marker, 1: member, index }): Reference => ({
        start: index,
        end: index + marker.length,
        member: member as ScopeMember,
        usage: 'location',
      }),
    );
    const loaders = this.statements
      .filter(({ start }) => start > this.sections[0].start)
      .flatMap((statement) => findLoaderReferences(statement, this.helpers.has('__require')));
    return [...markers, ...loaders];
  }

  private getScope(offset: number) {
    const scope = { index: this.scopes.size, usesLocation: false, hasComputedImport: false };
    return this.scopes.getOrInsert(this.findPath(offset), scope);
  }

  private bindReference({ start, end, member, usage }: Reference): Edit {
    const scope = this.getScope(start);
    scope.usesLocation ||= usage === 'location';
    scope.hasComputedImport ||= usage === 'computed';
    return { start, end, text: getBindingName(member, scope.index).padEnd(end - start) };
  }

  /** Turns `"path"(exports, module) {…}` in a `__commonJS` call into a getter that compiles that function. */
  private createSloppyEdits(): Edit[] {
    if (!this.helpers.has('__commonJS')) return [];
    const declarators = getDeclarators(this.statements);
    return [...declarators.values()].flatMap(({ init }) => {
      if (init?.type !== 'CallExpression' || (init.callee as acorn.Identifier).name !== '__commonJS') return [];
      const path = this.findPath(init.start);
      if (path.startsWith('millrace:') || !isSloppyFile(resolve(this.options.workingDirectory, path))) return [];
      const [method] = (init.arguments[0] as acorn.ObjectExpression).properties as acorn.Property[];
      const { start, end, loc } = method.value;
      const source = this.code.slice(start, end).replace(/^(.*\n\s*)"use strict";/, '$1');
      const scopeIndex = this.getScope(start).index;
      // `require` is for a direct `eval`. The other names are the bundle's variables that the function uses.
      const bindings = new Set([`require: ${getBindingName('require', scopeIndex)}`]);
      for (const member of SCOPE_MEMBERS) bindings.add(getBindingName(member, scopeIndex));
      walkTree(method.value, (node) => {
        const name = node.type === 'Identifier' ? node.name : '';
        if (name === 'require' || !declarators.has(name)) return;
        bindings.add(GLOB_LOADER.test(name) ? `${name}: (path) => ${name}(path)` : name);
      });
      const { start: first, end: last } = loc as acorn.SourceLocation;
      const call = `__millraceCompileSloppy(${JSON.stringify(source)}, ${first.line - 1}, { ${[...bindings]} })`;
      const text = `get module() { return ${call};${'\n'.repeat(last.line - first.line)}}`;
      return [{ start: method.start, end, text }];
    });
  }

  /** Node's `require` of an ES module returns its "module.exports" export, which `module-sync` packages rely on. */
  private createInteropEdits(): Edit[] {
    const helper = this.helpers.get('__toCommonJS')?.init as acorn.ArrowFunctionExpression | undefined;
    if (!helper) return [];
    const { name } = helper.params[0] as acorn.Identifier;
    const { start } = helper.body;
    return [{ start, end: start, text: `"module.exports" in ${name} ? ${name}["module.exports"] : ` }];
  }

  /** Returns a single line, like `PRELUDE_PLACEHOLDER`, so that line numbers do not change. */
  private createPrelude(): string {
    const { workingDirectory, providedModules, searchesWorkerDirectory, getRuntimePath } = this.options;
    const declarations = this.scopes.entries().map(([path, { index, ...usage }]) => {
      const filename = JSON.stringify(getRuntimePath(resolve(workingDirectory, path), usage));
      const pattern = SCOPE_MEMBERS.map((member) => `${member}: ${getBindingName(member, index)}`);
      return `const { ${pattern} } = __millraceCreateScope(${filename}, ${searchesWorkerDirectory});`;
    });
    const keys = Object.entries(providedModules).map(([specifier, path]) => [specifier, basename(path, '.js')]);
    return [`const __millraceOwnModules = new Map(${JSON.stringify(keys)});`, ...declarations].join(' ');
  }
}

/** Rewrites `code`, which esbuild produced with `addSemanticsOptions`. Most bundles need no change. */
export function restoreModuleSemantics(code: string, options: SemanticsOptions): string {
  const needsRewrite = code.search(MARKER) >= 0 || NEEDS_SYNTAX_TREE.test(code);
  return needsRewrite ? new BundleEditor(code, options).rewriteBundle() : code;
}
