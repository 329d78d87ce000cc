/** Assembles lists, maps and structs from the levels of their leaf columns, as specified in LogicalTypes.md. */
import type { SchemaTree } from 'hyparquet';
import { evaluateCode, generateObjectLiteral } from '../../base/codegen.ts';
import type { LeafCursor } from './leaf-cursor.ts';
import { ConversionError } from './values.ts';

/** Returns the next value of a field, and advances the field's leaf cursors. */
type ValueReader = () => unknown;

export interface OpenLeaf {
  node: SchemaTree;
  leaf: LeafCursor;
  materialize: ((decoded: never) => unknown) | undefined;
}

interface Levels {
  definition: number;
  repetition: number;
}

const MAX_NESTING = 100;

/** Returns `path` extended to each leaf under its last node. */
export function getLeafPaths(path: SchemaTree[]): SchemaTree[][] {
  if (path.length > MAX_NESTING) throw new ConversionError(`the column is nested more than ${MAX_NESTING} levels deep`);
  const { children } = path[path.length - 1];
  return children.length === 0 ? [path] : children.flatMap((child) => getLeafPaths([...path, child]));
}

const hasAnnotation = ({ element }: SchemaTree, ...names: string[]) =>
  names.some((name) => element.converted_type === name || element.logical_type?.type === name);

export function createNestedReader(column: SchemaTree, openLeaves: OpenLeaf[]): ValueReader {
  const leavesByNode = new Map(openLeaves.map((openLeaf) => [openLeaf.node, openLeaf]));
  const getLeaves = (node: SchemaTree) =>
    getLeafPaths([node]).map((path) => (leavesByNode.get(path[path.length - 1]) as OpenLeaf).leaf);

  function createFieldReader(
    node: SchemaTree,
    parentLevels: Levels,
    createInnerReader = createContentReader,
  ): ValueReader {
    const repetitionType = node.element.repetition_type;
    if (repetitionType === 'REQUIRED') return createInnerReader(node, parentLevels);
    const definition = parentLevels.definition + 1;
    const repetition = parentLevels.repetition + (repetitionType === 'REPEATED' ? 1 : 0);
    const readValue = createInnerReader(node, { definition, repetition });
    const leaves = getLeaves(node);
    const [firstLeaf] = leaves;
    const skipIfAbsent = () => {
      if (firstLeaf.page.definitions[firstLeaf.level] >= definition) return false;
      for (const leaf of leaves) leaf.level++;
      return true;
    };
    if (repetitionType !== 'REPEATED') return () => (skipIfAbsent() ? null : readValue());
    return () => {
      if (skipIfAbsent()) return [];
      const items = [readValue()];
      while (firstLeaf.page.repetitions[firstLeaf.level] === repetition) items.push(readValue());
      return items;
    };
  }

  function createStructReader(
    node: SchemaTree,
    levels: Levels,
    names = node.children.map(({ element }) => element.name),
  ): ValueReader {
    const scope = Object.fromEntries(node.children.map((child, i) => [`read${i}`, createFieldReader(child, levels)]));
    return evaluateCode(
      scope,
      `return () => (${generateObjectLiteral(names.map((name, i) => [name, `read${i}()`]))});`,
      true,
    );
  }

  function createContentReader(node: SchemaTree, levels: Levels): ValueReader {
    const openLeaf = leavesByNode.get(node);
    if (openLeaf) {
      const { leaf, materialize } = openLeaf;
      return () => {
        leaf.level++;
        return materialize ? materialize(leaf.readValue() as never) : leaf.readValue();
      };
    }
    if (hasAnnotation(node, 'VARIANT')) throw new ConversionError('the VARIANT type is not supported');
    const [child] = node.children;
    const isWrapper = node.children.length === 1 && child.element.repetition_type === 'REPEATED';
    if (isWrapper && hasAnnotation(node, 'MAP', 'MAP_KEY_VALUE') && child.children.length === 2) {
      const readEntries = createFieldReader(child, levels, (entry, entryLevels) =>
        createStructReader(entry, entryLevels, ['key', 'value']),
      );
      if (!hasAnnotation(child.children[0], 'STRING', 'UTF8')) return readEntries;
      return () =>
        Object.fromEntries((readEntries() as { key: string; value: unknown }[]).map(({ key, value }) => [key, value]));
    }
    if (!isWrapper || !hasAnnotation(node, 'LIST', 'MAP')) return createStructReader(node, levels);
    // In lists from older writers, the repeated field is itself the element.
    const isElement =
      child.children.length !== 1 ||
      child.children[0].element.repetition_type === 'REPEATED' ||
      ['array', `${node.element.name}_tuple`].includes(child.element.name);
    return isElement
      ? createFieldReader(child, levels)
      : createFieldReader(child, levels, (list, listLevels) => createFieldReader(list.children[0], listLevels));
  }

  return createFieldReader(column, { definition: 0, repetition: 0 });
}
