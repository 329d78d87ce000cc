/**
 * Statically determines which fields of its first argument a function reads. Only `record.a.b` and destructuring are
 * recognized as field reads. Any other use of the argument, or unparsable source code, yields `'all'`.
 */
import { createRequire } from 'node:module';
import type * as acorn from 'acorn';
import { type Fields, mergeFields, NO_FIELDS } from '../base/fields.ts';

type Node = acorn.AnyNode;
/** An AST node and the linked list of its ancestors, up to the function. */
type Ancestry = { node: Node; parent?: Ancestry };
type IdentifierUse = Ancestry & { node: acorn.Identifier };

/** Identifiers through which code can access an argument without using its name. */
const DYNAMIC_ACCESS_NAMES = new Set(['arguments', 'eval']);

function parseFunction(fn: unknown): acorn.Function | undefined {
  const { parseExpressionAt } = createRequire(import.meta.url)('acorn') as typeof acorn;
  const source = Function.prototype.toString.call(fn);
  const node = parseExpressionAt(source, 0, { ecmaVersion: 'latest' });
  const isFunction = node.type === 'ArrowFunctionExpression' || node.type === 'FunctionExpression';
  return isFunction && node.end === source.length ? node : undefined;
}

function findIdentifiers(root: object): IdentifierUse[] {
  const identifiers: IdentifierUse[] = [];
  const pending: [value: unknown, parent?: Ancestry][] = [[root]];
  for (const [value, parent] of pending) {
    if (typeof value !== 'object' || value === null) continue;
    const node = value as Node;
    if (node.type === 'Identifier') identifiers.push({ node, parent });
    const ancestry = Array.isArray(value) ? parent : { node, parent };
    for (const child of Object.values(value)) pending.push([child, ancestry]);
  }
  return identifiers;
}

/** Returns `undefined` for `Object.prototype` members such as `__proto__`, which can expose other fields. */
function getFieldName(key: Node, isComputed: boolean): string | undefined {
  const name = key.type === 'Literal' ? String(key.value) : key.type === 'Identifier' && !isComputed && key.name;
  return name === false || name in Object.prototype ? undefined : name;
}

/** A method call passes its receiver as `this`, so the method can read any field. */
function isCallee({ node, parent }: Ancestry): boolean {
  const parentNode = parent?.node;
  if (parentNode?.type === 'ChainExpression') return isCallee(parent as Ancestry);
  if (parentNode?.type === 'CallExpression') return parentNode.callee === node;
  return parentNode?.type === 'TaggedTemplateExpression' && parentNode.tag === node;
}

/** Whether the identifier is a property name and not a variable, like the second `order` in `order.order`. */
function isPropertyName({ node, parent }: Ancestry): boolean {
  const parentNode = parent?.node;
  if (parentNode?.type === 'MemberExpression') return parentNode.property === node && !parentNode.computed;
  return parentNode?.type === 'Property' && parentNode.key === node && !parentNode.computed && !parentNode.shorthand;
}

function analyzeMemberAccess({ node, parent }: Ancestry): Fields {
  const parentNode = parent?.node;
  if (parentNode?.type !== 'MemberExpression' || parentNode.object !== node || isCallee(parent as Ancestry))
    return 'all';
  const name = getFieldName(parentNode.property, parentNode.computed);
  return name === undefined ? 'all' : new Map([[name, analyzeMemberAccess(parent as Ancestry)]]);
}

/** A variable that shadows the argument is treated as the argument, which can only add fields. */
function analyzePattern(pattern: Node, identifiers: IdentifierUse[]): Fields {
  const analyzeField = (name: string | undefined, nestedPattern: Node): Fields =>
    name === undefined || nestedPattern.type === 'RestElement'
      ? 'all'
      : new Map([[name, analyzePattern(nestedPattern, identifiers)]]);
  switch (pattern.type) {
    case 'Identifier': {
      const uses = identifiers.filter(({ node }) => node.name === pattern.name && node.start !== pattern.start);
      return mergeFields(...uses.filter((use) => !isPropertyName(use)).map(analyzeMemberAccess));
    }
    case 'AssignmentPattern':
      return analyzePattern(pattern.left, identifiers);
    case 'ArrayPattern':
      return mergeFields(...pattern.elements.map((item, index) => (item ? analyzeField(`${index}`, item) : undefined)));
    case 'ObjectPattern':
      return mergeFields(
        ...pattern.properties.map((property) =>
          property.type === 'RestElement'
            ? 'all'
            : analyzeField(getFieldName(property.key, property.computed), property.value),
        ),
      );
    default:
      return 'all';
  }
}

function analyzeFunction(fn: unknown): Fields {
  const node = parseFunction(fn);
  if (!node) return 'all';
  const identifiers = findIdentifiers([node.params, node.body]);
  if (identifiers.some(({ node }) => DYNAMIC_ACCESS_NAMES.has(node.name))) return 'all';
  return node.params.length === 0 ? NO_FIELDS : analyzePattern(node.params[0], identifiers);
}

function tryAnalyzeFunction(fn: unknown): Fields {
  try {
    return analyzeFunction(fn);
  } catch {
    // The source is not an expression (a method or native code), or its nesting overflows the stack.
    return 'all';
  }
}

const fieldsByFunction = new WeakMap<object, Fields>();

export function getAccessedFields(...functions: ((record: never) => unknown)[]): Fields {
  return mergeFields(...functions.map((fn) => fieldsByFunction.getOrInsertComputed(fn, tryAnalyzeFunction)));
}
