import java.lang.instrument.ClassFileTransformer;
import java.lang.instrument.Instrumentation;
import java.security.ProtectionDomain;
import org.objectweb.asm.ClassReader;
import org.objectweb.asm.ClassVisitor;
import org.objectweb.asm.ClassWriter;
import org.objectweb.asm.MethodVisitor;
import org.objectweb.asm.Opcodes;

/**
 * A Java agent that makes every socket of its JVM bind to loopback.
 *
 * <p>The shuffle handler and the MapReduce application master listen on every interface, whatever
 * the configuration says. All of the JDK's sockets bind through one method, so this rewrites it.
 */
public final class Loopback implements ClassFileTransformer {
  private static final String BIND =
      "(Ljava/net/ProtocolFamily;Ljava/io/FileDescriptor;Ljava/net/InetAddress;I)V";
  private static final int ADDRESS_ARGUMENT = 2;

  private boolean patched;

  public static void premain(String options, Instrumentation jvm) throws Exception {
    Class<?> net = Class.forName("sun.nio.ch.Net");
    Loopback agent = new Loopback();
    jvm.addTransformer(agent, true);
    jvm.retransformClasses(net);
    jvm.removeTransformer(agent);
    // The JVM ignores a transformer that fails, and the ports would then be open.
    if (!agent.patched) {
      throw new IllegalStateException("cannot confine this JVM's sockets to loopback");
    }
  }

  @Override
  public byte[] transform(
      ClassLoader loader, String name, Class<?> old, ProtectionDomain domain, byte[] bytes) {
    if (!"sun/nio/ch/Net".equals(name)) {
      return null;
    }
    ClassWriter writer = new ClassWriter(0);
    BindRewriter rewriter = new BindRewriter(writer);
    new ClassReader(bytes).accept(rewriter, 0);
    byte[] rewritten = writer.toByteArray();
    patched = rewriter.found;
    return rewritten;
  }

  private static final class BindRewriter extends ClassVisitor {
    boolean found;

    BindRewriter(ClassVisitor next) {
      super(Opcodes.ASM9, next);
    }

    @Override
    public MethodVisitor visitMethod(
        int access, String name, String descriptor, String signature, String[] exceptions) {
      MethodVisitor method = super.visitMethod(access, name, descriptor, signature, exceptions);
      if (!name.equals("bind") || !descriptor.equals(BIND)) {
        return method;
      }
      found = true;
      return new MethodVisitor(Opcodes.ASM9, method) {
        @Override
        public void visitCode() {
          super.visitCode();
          visitMethodInsn(Opcodes.INVOKESTATIC, "java/net/InetAddress", "getLoopbackAddress",
              "()Ljava/net/InetAddress;", false);
          visitVarInsn(Opcodes.ASTORE, ADDRESS_ARGUMENT);
        }
      };
    }
  }
}
